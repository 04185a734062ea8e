"""The specification: every operation in plain torch, on any device."""

from moe_mx.kernels.reference import (
    activations,
    dense,
    gemm,
    groups,
    layer,
    layout,
    low_rank,
    quantize,
    update,
    weights,
    widen,
)

__all__ = [
    "activations",
    "dense",
    "gemm",
    "groups",
    "layer",
    "layout",
    "low_rank",
    "quantize",
    "update",
    "weights",
    "widen",
]
