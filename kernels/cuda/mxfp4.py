"""Widens MXFP4 weights to e4m3."""

from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import Groups, StoredWeights

WIDEN = Entry("quantize/widen_mxfp4.cu", "widen_mxfp4", 256)


@cuda_kernel("widen")
def widen(codes: Tensor, scales: Tensor, groups: Groups, out: StoredWeights) -> None:
    assert out.scales is not None
    _, rows, size = codes.shape
    vectors = not (size % 16 or codes.data_ptr() % 16 or out.values.data_ptr() % 16)
    source = dict(codes=codes, scales=scales, starts=groups.starts, rows=rows, size=size)
    launch(WIDEN, (vectors,), codes, out.scales.numel(), **source, out=out.values, tile_scales=out.scales)
