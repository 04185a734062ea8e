"""MXFP4 as e4m3 with one scale a tile."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels.formats import WIDENED_SHIFT
from moe_mx.kernels.operands import BLOCK, TILE, Groups, StoredWeights
from moe_mx.kernels.reference.quantize import SCALE_NAN, dequantize
from moe_mx.kernels.registry import register


@register("widen", "torch", 0)
def widen(codes: Tensor, scales: Tensor, groups: Groups, out: StoredWeights) -> None:
    assert out.scales is not None
    if not scales.numel():
        return
    _, rows, blocks = scales.shape
    largest = F.max_pool2d(scales.float(), (TILE, TILE // BLOCK), ceil_mode=True)
    of_tile = torch.where(largest == SCALE_NAN, largest, (largest - WIDENED_SHIFT).clamp(min=0))
    shared = of_tile.repeat_interleave(TILE, 1).repeat_interleave(TILE // BLOCK, 2)[:, :rows, :blocks]
    relative = (scales - shared + 127).clamp(min=1).masked_fill(shared == SCALE_NAN, SCALE_NAN).to(torch.uint8)
    values = dequantize(codes, relative, "e2m1")
    wide = values.to(torch.float8_e4m3fn).view(torch.uint8).masked_fill(values.isnan(), 0x7F)
    has_rows = (groups.starts.diff() > 0)[:, None, None]
    out.values.copy_(torch.where(has_rows, wide, out.values))
    out.scales.copy_(torch.where(has_rows, of_tile.to(torch.uint8), out.scales))
