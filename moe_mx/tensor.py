"""MX tensors, and the blocked layout of their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import BACKENDS, ROUNDINGS
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Region
from moe_mx.kernels.reference.quantize import dequantize

REGIONS = {"block": Region.BLOCK, "row": Region.ROW, "tile": Region.TILE}


@dataclass(frozen=True, eq=False)
class MXTensor:
    """Element codes and one e8m0 scale for each 32 of them along `dim`."""

    data: Tensor
    scales: Tensor
    dim: int = -1
    format: str = "e4m3"
    region: str = "block"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        checks.check_dtype("dtype", dtype, checks.FLOATS)
        codes, scales = (t.view(torch.uint8).transpose(self.dim, -1) for t in (self.data, self.scales))
        return dequantize(codes, scales).transpose(self.dim, -1).to(dtype)


def _check_matrix(name: str, x: Tensor, dim: int) -> int:
    """Returns `dim` as -1 or -2."""
    if x.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(x.shape)}, but must have 2 or 3 dimensions")
    checks.check_choice("dim", dim, (-1, -2, x.ndim - 1, x.ndim - 2))
    return dim if dim < 0 else dim - x.ndim


def quantize(
    x: Tensor,
    dim: int = -1,
    format: str = "e4m3",
    rounding: str = "rceil",
    *,
    region: str = "block",
    backend: str = "auto",
) -> MXTensor:
    """Quantizes a 2D or 3D tensor in blocks of 32 along `dim`, which is contiguous in the result.

    region: what shares a scale. "block" is strict MX, "row" 128 values along `dim`, and "tile" 128 x 128.
    """
    checks.check_tensor("x", x, None)
    dim = _check_matrix("x", x, dim)
    checks.check_choice("format", format, ("e4m3",))
    checks.check_choice("rounding", rounding, ROUNDINGS)
    checks.check_choice("region", region, tuple(REGIONS))
    checks.check_choice("backend", backend, BACKENDS)
    batch = x.detach().transpose(dim, -1)
    parts = ops.quantize(batch if x.ndim == 3 else batch[None], REGIONS[region], rounding, backend)
    codes, scales = ((part if x.ndim == 3 else part[0]).transpose(dim, -1) for part in parts)
    return MXTensor(codes.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu), dim, format, region)


def to_blocked(scales: Tensor, offs: Tensor | None = None, *, dim: int = -2, backend: str = "auto") -> Tensor:
    """Lays e8m0 or uint8 scales out in the 128x4 tiles that block-scaled GEMMs read, padded with zeros.

    With R the rows rounded up to 128 and C the columns rounded up to 4:
    [rows, cols] gives [R, C], and [E, rows, cols] gives [E, R, C].
    With `offs` (int32 [G], each group's end along `dim`), each group is laid out on its own, one after another:
    groups of rows give [rows + 128 G, C], and groups of columns (dim=-1) give [R, cols + 4 G].
    """
    checks.check_tensor("scales", scales, None, (torch.float8_e8m0fnu, torch.uint8))
    dim = _check_matrix("scales", scales, dim)
    checks.check_choice("backend", backend, BACKENDS)
    raw = scales.view(torch.uint8)
    if offs is None:
        blocked = ops.to_blocked(raw, backend) if raw.ndim == 3 else ops.to_blocked(raw[None], backend)[0]
        return blocked.view(scales.dtype)
    checks.check_tensor("scales", raw, {"rows": None, "cols": None}, (torch.uint8,))
    checks.check_tensor("offs", offs, {"groups": None}, (torch.int32,), scales.device)
    checks.check_size("the number of groups in offs", len(offs), 1, checks.MAX_EXPERTS)
    checks.check_size("the grouped length of scales", raw.shape[dim], 0, checks.MAX_ROWS)
    checks.check_offset_values(offs, raw.shape[dim])
    groups = ops.plan_groups(offs.contiguous(), raw.shape[dim], backend)
    return ops.to_blocked_groups(raw, groups, dim + 2, backend).view(scales.dtype)
