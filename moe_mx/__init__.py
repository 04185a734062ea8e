"""Train Mixture-of-Experts layers with their expert GEMMs in MXFP8."""

from typing import TYPE_CHECKING, Any

from moe_mx import torchao_ops  # noqa: F401  (defines operators)
from moe_mx.config import Config
from moe_mx.dense import Linear, linear
from moe_mx.experts import Experts
from moe_mx.extension import list_kernels, register_kernel
from moe_mx.grouped import grouped_mm
from moe_mx.integrations.conversion import convert, unconvert
from moe_mx.kernels.registry import KernelUnavailable, kernels_used
from moe_mx.moe import MoE
from moe_mx.numerics import probe
from moe_mx.scaled import scaled_mm
from moe_mx.tensor import MXTensor, quantize, to_blocked
from moe_mx.weight_cache import reuse_weights

if TYPE_CHECKING:
    from moe_mx.parallel import expert_parallel

__all__ = [
    "Config",
    "Experts",
    "KernelUnavailable",
    "Linear",
    "MXTensor",
    "MoE",
    "convert",
    "expert_parallel",
    "grouped_mm",
    "kernels_used",
    "linear",
    "list_kernels",
    "probe",
    "quantize",
    "register_kernel",
    "reuse_weights",
    "scaled_mm",
    "to_blocked",
    "unconvert",
]


def __getattr__(name: str) -> Any:
    if name != "expert_parallel":
        raise AttributeError(f"module 'moe_mx' has no attribute {name!r}")
    from moe_mx.parallel import expert_parallel  # which takes seconds, for DTensor and FSDP2

    return expert_parallel
