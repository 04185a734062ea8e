"""Our CUDA kernels for sm_90. Their sources are in csrc/, and each is compiled when it first runs."""

from moe_mx.kernels.cuda import activations, converting, gemm, groups, layer, layout, low_rank, mxfp4, quantize, update

__all__ = ["activations", "converting", "gemm", "groups", "layer", "layout", "low_rank", "mxfp4", "quantize", "update"]
