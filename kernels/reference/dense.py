"""Dense products in float32."""

import torch
from torch import Tensor

from moe_mx.kernels.matrices import MX_SCALES, Matrix, finish
from moe_mx.kernels.reference.quantize import dequantize
from moe_mx.kernels.registry import register


def _values(x: Matrix) -> Tensor:
    if x.scales is None:
        return x.data.float()
    if x.scaling == MX_SCALES:
        return dequantize(x.data.view(torch.uint8), x.scales, x.format)[:, : x.depth]
    if x.block is None:
        return x.data.float() * x.scales
    row, col = (
        torch.arange(size, device=x.data.device) // side for size, side in zip(x.data.shape, x.block, strict=True)
    )
    return x.data.float() * x.scales[row][:, col]


@register("scaled_mm", "torch", 0)
def scaled_mm(a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast(a.data.device.type, enabled=False):
        return finish(_values(a) @ _values(b).T, alpha, bias, dtype)
