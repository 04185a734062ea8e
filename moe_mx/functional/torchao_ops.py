"""torchao's three CUDA operators under `torch.ops.moe_mx`, with its positional arguments, shapes and strides.

Each also takes `backend`. Each is made of operators that have fake kernels, so it is its own fake kernel.
"""

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import ROUNDINGS
from moe_mx.formats.tensor import quantize, to_blocked
from moe_mx.library import define


def _quantize(input: Tensor, dim: int, fp8_format: str, scaling_mode: str, backend: str) -> tuple[Tensor, Tensor]:
    checks.check_choice("fp8_format", fp8_format, ("e4m3", "e5m2"))
    checks.check_choice("scaling_mode", scaling_mode, ROUNDINGS)
    q = quantize(input, dim, fp8_format, scaling_mode, backend=backend)
    return q.data, q.scales.view(torch.uint8).contiguous().view(q.scales.dtype)


def mxfp8_quantize(
    input: Tensor,
    rowwise: bool,
    colwise: bool,
    scale_dim_x: int,
    scale_dim_y: int,
    fp8_format: str,
    scaling_mode: str,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns data_rowwise, data_colwise, scales_rowwise and scales_colwise, the unwanted ones empty.

    Rowwise scales are [rows, cols / 32]. Colwise data has strides (1, rows), and its scales are [cols, rows / 32]
    with strides (1, cols).
    """
    checks.check_tensor("input", input, {"rows": None, "cols": None})
    if not (rowwise or colwise):
        raise ValueError("rowwise and colwise are both False, but at least one must be True")
    checks.check_choice("scale_dim_x", scale_dim_x, (32,) if rowwise else (1, 32))
    checks.check_choice("scale_dim_y", scale_dim_y, (32,) if colwise else (1, 32))
    by_row = _quantize(input, -1, fp8_format, scaling_mode, backend) if rowwise else None
    by_col = _quantize(input, -2, fp8_format, scaling_mode, backend) if colwise else None
    unwanted = tuple(part.new_empty(0) for part in by_row or by_col or ())
    data_rowwise, scales_rowwise = by_row or unwanted
    data_colwise, scales_colwise = (by_col[0], by_col[1].T) if by_col else unwanted
    return data_rowwise, data_colwise, scales_rowwise, scales_colwise


def mxfp8_quantize_3d(
    input: Tensor, scale_dim_n: int, fp8_format: str, scaling_mode: str, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """input: [E, N, K]. Returns data with strides (N K, 1, N), and contiguous scales [E, N / 32, K]."""
    checks.check_tensor("input", input, {"E": None, "N": None, "K": None})
    checks.check_choice("scale_dim_n", scale_dim_n, (32,))
    return _quantize(input, -2, fp8_format, scaling_mode, backend)


def mx_block_rearrange_2d_M_groups(
    scales: Tensor, group_end_offsets: Tensor, chunks_per_tb: int, backend: str = "auto"
) -> Tensor:
    """`to_blocked` by groups of rows. `chunks_per_tb` tunes torchao's kernel, and changes nothing here."""
    checks.check_tensor("group_end_offsets", group_end_offsets, {"groups": None}, (torch.int32,), scales.device)
    checks.check_choice("chunks_per_tb", chunks_per_tb, (1, 4, 8, 16))
    return to_blocked(scales, group_end_offsets, backend=backend)


for _op in (mxfp8_quantize, mxfp8_quantize_3d, mx_block_rearrange_2d_M_groups):
    define(_op.__name__, _op, _op)
