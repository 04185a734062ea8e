"""Launches the grouped products. Each method of `device.gemm` is a kernel of its own in the registry."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels.archs import BLOCK_SCALED
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, ceil_div
from moe_mx.kernels.registry import SHARED, KernelUnavailable, arch_of
from moe_mx.kernels.triton.quantize import expand
from moe_mx.kernels.triton.runtime import ARCHS, FP8_ARCHS, Tiles, launch, register

# These have 227 KiB of shared memory a block. The other cards have 64 to 163.
ROOMY_ARCHS = ("sm_90", "sm_100", "sm_103")


class Tiling(NamedTuple):
    height: int  # of each part of a program's 128 rows
    width: int
    depth: int
    warps: int
    stages: int


class ScaleTiles(Tiles):
    """An operand's scales, read for `tiles` tiles of rows at a time."""

    def __init__(self, scales: Tensor, tiles: int) -> None:
        super().__init__(scales.flatten(-2), tiles, TILE_SCALES)

    def argument(self, arch: str) -> Any:
        flat = super().argument(arch)
        if isinstance(flat, tuple):
            return flat
        # A TMA box is at most 256 wide, and `tcgen05.cp` needs the two halves of a tile side by side.
        return flat.from_tensor(flat.base.unflatten(1, (-1, 256)), [self.shape[0], 2, 256])


def tiling(method: str, arch: str) -> Tiling:
    """Those of sm_90 are the fastest measured. The others are chosen to fit shared memory and registers."""
    roomy = arch in ROOMY_ARCHS
    if method == "fp8":
        # On Hopper two such programs share a multiprocessor, and one multiplies while the other scales.
        return Tiling(64, 128, 128, 4, 3) if arch == "sm_90" else Tiling(128, 128, 128, 8, 3)
    if method == "block_scaled" and roomy:
        # Hopper runs this method only to check it, and needs room for the operands of Triton's emulation.
        return Tiling(128, 256, 128, 8, 2 if arch == "sm_90" else 4)
    if method == "block_scaled":
        return Tiling(128, 128, 128, 8, 2 if "gfx" in arch else 3)
    return Tiling(128, 256, 64, 8, 4) if roomy else Tiling(128, 128, 64, 8, 2 if "gfx" in arch else 3)


def _triton_release() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def _launch(
    program: str, method: str, tiles: int, cols: int, a: Operand, b: Operand, groups: Groups, *args: object
) -> None:
    """Covers `tiles` tiles of 128 rows by `cols` columns."""
    arch = arch_of(a.codes.device)
    if method == "block_scaled" and arch == "sm_121" and _triton_release() < (3, 8):
        # Its emulation is slower than our bf16 route, and mishandles the scale bytes 0 and 255.
        raise KernelUnavailable("Triton before 3.8 has no block-scaled product for sm_121")
    t = tiling(method, arch)
    a_values, b_values = (expand(x, groups) if method == "bf16" else x.codes.view(torch.float8_e4m3fn) for x in (a, b))
    a_scales, b_scales = (
        ScaleTiles(x.scales, rows // TILE) if method == "block_scaled" else x.scales
        for x, rows in ((a, TILE), (b, t.width))
    )
    operands = Tiles(a_values, t.height, t.depth), a_scales, Tiles(b_values, t.width, t.depth), b_scales
    count = tiles * ceil_div(cols, t.width)
    launch(program, count, a.codes.device, *operands, *args, method, t[:3], num_warps=t.warps, num_stages=t.stages)


def grouped_gemm(method: str, a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor) -> None:
    rows, cols = out.shape
    args = *groups[:4], bias, out, groups.num_groups, groups.num_chunks, rows, cols, b.codes.shape[2] // TILE
    _launch("gemm.grouped_gemm", method, groups.num_chunks + 1, cols, a, b, groups, *args)


def grouped_wgrad(method: str, a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: bool) -> None:
    experts, rows, cols = out.shape
    args = groups.chunk_starts, groups.fill, out, out.stride(), rows, cols, accumulate
    _launch("gemm.grouped_wgrad", method, experts * ceil_div(rows, TILE), cols, a, b, groups, *args)


for _product in (grouped_gemm, grouped_wgrad):
    for _method, _priority, _archs, _needs in (
        ("block_scaled", 12, BLOCK_SCALED, ()),
        ("fp8", 11, FP8_ARCHS, (SHARED,)),
        ("bf16", 10, ARCHS, ()),
    ):
        _op = _product.__name__
        register(_op, _priority, _archs, name=f"triton.{_op}_{_method}", formats=("e4m3",), needs=_needs)(
            functools.partial(_product, _method)
        )


def fill_tail(out: Tensor, groups: Groups) -> None:
    """Writes `groups.fill` to the rows of no group, and touches no other. out: [rows, N], contiguous."""
    programs = min(ceil_div(out.numel(), 1024), 512)
    launch("gemm.fill_tail", programs, out.device, groups.starts[-1:], groups.fill, out, *out.shape, 1024)


@register("unquantized_wgrad")
def unquantized_wgrad(a: Tensor, b: Tensor, groups: Groups, out: Tensor, accumulate: bool) -> None:
    experts, rows, cols = out.shape
    side, depth = (128, 64) if a.dtype == b.dtype != torch.float32 else (64, 32)
    count = experts * ceil_div(rows, side) * ceil_div(cols, side)
    args = a, a.stride(), b, b.stride(), groups.starts, groups.fill, out, out.stride(), rows, cols, accumulate
    launch("gemm.unquantized_wgrad", count, out.device, *args, side, depth, num_warps=8)


@register("group_sums")
def group_sums(x: Tensor, groups: Groups) -> Tensor:
    cols, width = x.shape[1], 64
    out = x.new_empty((groups.num_groups, cols), dtype=torch.float32)
    args = x, x.stride(), groups.starts, groups.fill, out, cols, width
    launch("gemm.group_sums", groups.num_groups * ceil_div(cols, width), x.device, *args, num_warps=8)
    return out
