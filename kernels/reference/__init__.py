"""The specification: every operation in plain torch, on any device."""

from moe_mx.kernels.reference import gemm, groups, layer, layout, quantize

__all__ = ["gemm", "groups", "layer", "layout", "quantize"]
