"""The Triton back end. These modules register and launch the programs in `device`, which alone imports Triton."""

from moe_mx.kernels.triton import dense, gemm, layer, layout, low_rank, published, quantize, update

__all__ = ["dense", "gemm", "layer", "layout", "low_rank", "published", "quantize", "update"]
