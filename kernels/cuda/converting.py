"""The grouped GEMM that reads weights as they are stored, and converts them on their way to the tensor cores."""

import torch
from torch import Tensor

from moe_mx.kernels import costs, ops
from moe_mx.kernels.cuda import tiling
from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.driver import Entry, TensorMap, launch
from moe_mx.kernels.operands import TILE, Groups, Operand, StoredWeights, aligned, ceil_div
from moe_mx.kernels.registry import SHARED

CONVERTING_GEMM = Entry("converting.cu", "converting_gemm", 384, 227 * 1024)
BOX_ROWS = 32  # of the result, as in csrc/converting_store.cuh


def _map_in_bytes(x: Tensor, box_rows: int) -> TensorMap:
    """x: [batch, rows, width], with contiguous rows. The stride of a batch of one may be anything."""
    (batch, rows, width), size = x.shape, x.element_size()
    strides = (x.stride(1) * size, (x.stride(0) if batch > 1 else x.stride(1) * rows) * size)
    return TensorMap(x.data_ptr(), torch.uint8, (width * size, rows, batch), strides, (128, box_rows))


@cuda_kernel("weights_gemm", name="cuda.weights_gemm_float_scales", needs=(SHARED, costs.ADDRESSABLE, ops.FLOAT_SCALES))
@cuda_kernel("weights_gemm", needs=(SHARED, costs.ADDRESSABLE, costs.FEW_ROWS, ops.POWERS_OF_TWO))
def weights_gemm(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    if not out.numel():
        return
    (m, n), size, count = out.shape, out.element_size(), groups.num_groups
    transposed, codes, scales = costs.is_transposed(w.values), aligned(a.codes), w.scales
    in_floats = scales is not None and scales.dtype == torch.float32
    slabs, blocks = tiling.choose_passes(count, m, n, tiling.usable_multiprocessors(out.device))
    launch(
        CONVERTING_GEMM,
        (w.values.dtype, transposed, out.dtype),
        out,
        blocks,
        _map_in_bytes(codes[None], tiling.SLAB),
        _map_in_bytes(w.values.mT if transposed else w.values, TILE),
        TensorMap(out.data_ptr(), out.dtype, (n, m, 1), (n * size, m * n * size), (128 // size, BOX_ROWS)),
        aligned(a.scales),
        *((None, scales) if in_floats else (scales, None)),
        *((0, 0, 0) if scales is None else scales.stride()),
        *(groups.starts, groups.chunk_starts, groups.fill, groups.tickets, bias, out),
        *(count, m, n, ceil_div(codes.shape[1], TILE), slabs, int(rounding == "rceil")),
    )
