"""MX tensors, and the blocked layout of their scales."""

import os
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import BACKENDS, ROUNDINGS
from moe_mx.formats import tensor_file
from moe_mx.kernels import ops
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import BLOCK, TILE, Region, ceil_div, round_up
from moe_mx.library import define

REGIONS = {"block": Region.BLOCK, "row": Region.ROW, "tile": Region.TILE}
SCALE_DTYPES = (torch.float8_e8m0fnu, torch.uint8)

# The operators below work on bytes [batch, rows, depth], with blocks along the depth.


def _quantize(x: Tensor, region: str, rounding: str, format: str, ties: str, backend: str) -> tuple[Tensor, Tensor]:
    return ops.quantize(x, REGIONS[region], rounding, backend, format, ties)


def _quantize_fake(x: Tensor, region: str, rounding: str, format: str, ties: str, backend: str) -> tuple[Tensor, ...]:
    widths = FORMATS[format].bytes_for(x.shape[2]), ceil_div(x.shape[2], BLOCK)
    return tuple(x.new_empty((*x.shape[:2], width), dtype=torch.uint8) for width in widths)


def _dequantize_fake(
    codes: Tensor, scales: Tensor, depth: int, format: str, dtype: torch.dtype, backend: str
) -> Tensor:
    return codes.new_empty((*codes.shape[:2], depth), dtype=dtype)


def _to_blocked(scales: Tensor, offs: Tensor | None, dim: int, backend: str) -> Tensor:
    if offs is None:
        return ops.to_blocked(scales, backend)
    checks.check_offset_values(offs, scales.shape[dim])
    groups = ops.plan_groups(offs.contiguous(), scales.shape[dim], backend)
    return ops.to_blocked_groups(scales[0], groups, dim + 2, backend)[None]


def _to_blocked_fake(scales: Tensor, offs: Tensor | None, dim: int, backend: str) -> Tensor:
    batch, rows, cols = scales.shape
    height = rows + TILE * offs.shape[0] if offs is not None and dim == -2 else round_up(rows, TILE)
    width = cols + 4 * offs.shape[0] if offs is not None and dim == -1 else round_up(cols, 4)
    return scales.new_empty((batch, height, width))


quantize_op = define("_quantize", _quantize, _quantize_fake)
dequantize_op = define("_dequantize", ops.dequantize, _dequantize_fake)
to_blocked_op = define("_to_blocked", _to_blocked, _to_blocked_fake)


def _batched(x: Tensor, dim: int) -> Tensor:
    return (x if x.ndim == 3 else x[None]).transpose(dim, -1)


def _unbatched(x: Tensor, dim: int, ndim: int) -> Tensor:
    return (x if ndim == 3 else x[0]).transpose(dim, -1)


def _check_matrix(name: str, x: Tensor, dim: int) -> int:
    """Returns `dim` as -1 or -2."""
    if x.ndim not in (2, 3):
        raise ValueError(f"{name} has shape {list(x.shape)}, but must have 2 or 3 dimensions")
    checks.check_choice("dim", dim, (-1, -2, x.ndim - 1, x.ndim - 2))
    return dim if dim < 0 else dim - x.ndim


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In inference mode, `view` would give a tensor whose changes torch no longer counts."""
    return x.detach() if x.dtype == dtype else x.view(dtype)


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


@dataclass(frozen=True, eq=False)
class MXTensor:
    """Element codes and one e8m0 scale for each 32 of them along `dim`. Both may be given as uint8.

    e2m1 packs two values a byte along `dim`, the first in the low half. `length` is the number of values along `dim`,
    which must be given only if it is odd and the format is e2m1.
    """

    data: Tensor
    scales: Tensor
    dim: int = -1
    format: str = "e4m3"
    length: int = -1
    # Kernels rely on the region without reading every scale, so only this module sets it.
    region: str = field(default="block", init=False)

    def __post_init__(self) -> None:
        checks.check_choice("format", self.format, tuple(FORMATS))
        element = FORMATS[self.format]
        other = torch.float4_e2m1fn_x2 if self.format == "e2m1" else torch.uint8
        checks.check_tensor(f"{self.format} data", self.data, None, (element.dtype, other))
        checks.check_tensor("scales", self.scales, None, SCALE_DTYPES, self.data.device)
        dim = _check_matrix("data", self.data, self.dim)
        most = self.data.shape[dim] * 8 // element.bits
        length = most if self.length == -1 else self.length
        checks.check_size("length", length, max(most + 1 - 8 // element.bits, 0), most)
        if list(self.scales.shape) != (shape := _resized(self.data, dim, ceil_div(length, BLOCK))):
            raise ValueError(
                f"scales has shape {list(self.scales.shape)}, but must be {shape}: "
                f"one for each 32 of the {length} values along dim {dim}, not in the blocked layout"
            )
        object.__setattr__(self, "data", _viewed(self.data, element.dtype))
        object.__setattr__(self, "scales", _viewed(self.scales, torch.float8_e8m0fnu))
        object.__setattr__(self, "dim", dim)
        object.__setattr__(self, "length", length)

    def _in_region(self, region: str) -> "MXTensor":
        object.__setattr__(self, "region", region)
        return self

    def _with(self, data: Tensor, scales: Tensor, dim: int) -> "MXTensor":
        return MXTensor(data, scales, dim, self.format, self.length)._in_region(self.region)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size(_resized(self.data, self.dim, self.length))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "MXTensor":
        """A view with the last two dimensions swapped."""
        return self._with(self.data.mT, self.scales.mT, -3 - self.dim)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "MXTensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}, but must be a device: use dequantize({device}) for the values")
        data, scales = (t.view(torch.uint8).to(device, non_blocking=non_blocking) for t in (self.data, self.scales))
        return self._with(data, scales, self.dim)

    def dequantize(self, dtype: torch.dtype = torch.float32, *, backend: str = "auto") -> Tensor:
        checks.check_dtype("dtype", dtype, checks.FLOATS)
        checks.check_choice("backend", backend, BACKENDS)
        codes, scales = (_batched(t.view(torch.uint8), self.dim) for t in (self.data, self.scales))
        values = dequantize_op(codes, scales, self.length, self.format, dtype, backend)
        return _unbatched(values, self.dim, self.data.ndim)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, a file already at `path` stays whole."""
        facts = {"dim": self.dim, "format": self.format, "length": self.length, "region": self.region}
        tensor_file.write(path, self.data.view(torch.uint8), self.scales.view(torch.uint8), facts)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> "MXTensor":
        """Reads a file that `save` wrote."""
        with tensor_file.reading(path) as (data, scales, facts):
            stored = cls(data, scales, facts["dim"], facts["format"], facts["length"])
            checks.check_choice("region", facts["region"], tuple(REGIONS))
            data, scales = (_batched(t, stored.dim).contiguous() for t in (data, scales))
            height, width = REGIONS[facts["region"]].value
            corners = scales[:, ::height, :: width // BLOCK]
            spread = corners.repeat_interleave(height, 1).repeat_interleave(width // BLOCK, 2)
            if not torch.equal(scales, spread[:, : scales.shape[1], : scales.shape[2]]):
                raise ValueError(f"its scales are not shared across each {facts['region']}, as it says they are")
        data, scales = (_unbatched(t, stored.dim, stored.data.ndim) for t in (data, scales))
        return stored._with(data, scales, stored.dim)._in_region(facts["region"]).to(device)


def quantize(
    x: Tensor,
    dim: int = -1,
    format: str = "e4m3",
    rounding: str = "rceil",
    *,
    ties: str = "even",
    region: str = "block",
    backend: str = "auto",
) -> MXTensor:
    """Quantizes a 2D or 3D tensor in blocks of 32 along `dim`, which is contiguous in the result.

    format: "e4m3", "e5m2" or "e2m1".
    rounding: of the scale. "rceil" clips nothing, "floor" is the OCP rule, and "rfloor" clips nearly every block.
    ties: "even", or for e2m1 "away" from zero.
    region: what shares a scale. "block" is strict MX, "row" 128 values along `dim`, and "tile" 128 x 128.
    """
    checks.check_tensor("x", x, None)
    dim = _check_matrix("x", x, dim)
    checks.check_choice("format", format, tuple(FORMATS))
    checks.check_choice("rounding", rounding, (*ROUNDINGS, "rfloor"))
    checks.check_choice(f"ties for {format}", ties, ("even", "away") if format == "e2m1" else ("even",))
    checks.check_choice("region", region, tuple(REGIONS))
    checks.check_choice("backend", backend, BACKENDS)
    parts = quantize_op(_batched(x.detach(), dim), region, rounding, format, ties, backend)
    codes, scales = (_unbatched(part, dim, x.ndim) for part in parts)
    return MXTensor(codes, scales, dim, format, x.shape[dim])._in_region(region)


def to_blocked(scales: Tensor, offs: Tensor | None = None, *, dim: int = -2, backend: str = "auto") -> Tensor:
    """Lays e8m0 or uint8 scales out in the 128x4 tiles that block-scaled GEMMs read, padded with zeros.

    With R the rows rounded up to 128 and C the columns rounded up to 4:
    [rows, cols] gives [R, C], and [E, rows, cols] gives [E, R, C].
    With `offs` (int32 [G], each group's end along `dim`), each group is laid out on its own, one after another:
    groups of rows give [rows + 128 G, C], and groups of columns (dim=-1) give [R, cols + 4 G].
    """
    checks.check_tensor("scales", scales, None, SCALE_DTYPES)
    dim = _check_matrix("scales", scales, dim)
    checks.check_choice("backend", backend, BACKENDS)
    if offs is not None:
        checks.check_tensor("scales", scales, {"rows": None, "cols": None}, SCALE_DTYPES)
        checks.check_tensor("offs", offs, {"groups": None}, (torch.int32,), scales.device)
        checks.check_size("the number of groups in offs", offs.shape[0], 1, checks.MAX_EXPERTS)
        checks.check_size("the grouped length of scales", scales.shape[dim], 0, checks.MAX_ROWS)
    blocked = to_blocked_op(_batched(scales.view(torch.uint8), -1), offs, dim, backend)
    return _unbatched(blocked, -1, scales.ndim).view(scales.dtype)
