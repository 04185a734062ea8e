"""Train Mixture-of-Experts layers with their expert GEMMs in MXFP8."""

from contextlib import nullcontext as reuse_weights  # no scope is needed, as every GEMM reads the weights as they are
from typing import TYPE_CHECKING, Any

from moe_mx import released  # noqa: F401  (defines module paths)
from moe_mx.config import Config
from moe_mx.formats.tensor import MXTensor, quantize, to_blocked
from moe_mx.functional import torchao_ops  # noqa: F401  (defines operators)
from moe_mx.functional.grouped import grouped_mm
from moe_mx.functional.linear import linear
from moe_mx.functional.probe import probe
from moe_mx.functional.scaled import scaled_mm
from moe_mx.integrations.checkpoints.api import export_pretrained, export_tensors, load_pretrained
from moe_mx.integrations.conversion import convert, unconvert
from moe_mx.integrations.quantizing import quantize_experts
from moe_mx.integrations.routing import record_routing, replay_routing
from moe_mx.integrations.trl import sync_with_trl
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.registry import KernelUnavailable, kernels_used
from moe_mx.nn.balancer import add_router_losses, set_router_loss_factor
from moe_mx.nn.experts import Experts
from moe_mx.nn.linear import Linear
from moe_mx.nn.moe import MoE
from moe_mx.optim.adafactor import TileAdafactor
from moe_mx.registration import list_kernels, register_kernel

if TYPE_CHECKING:
    from moe_mx.parallel import expert_parallel

__all__ = [
    "Activation",
    "Config",
    "Experts",
    "KernelUnavailable",
    "Linear",
    "MXTensor",
    "MoE",
    "TileAdafactor",
    "add_router_losses",
    "convert",
    "expert_parallel",
    "export_pretrained",
    "export_tensors",
    "grouped_mm",
    "kernels_used",
    "linear",
    "list_kernels",
    "load_pretrained",
    "probe",
    "quantize",
    "quantize_experts",
    "record_routing",
    "register_kernel",
    "replay_routing",
    "reuse_weights",
    "scaled_mm",
    "set_router_loss_factor",
    "sync_with_trl",
    "to_blocked",
    "unconvert",
]


def __getattr__(name: str) -> Any:
    if name != "expert_parallel":
        raise AttributeError(f"module 'moe_mx' has no attribute {name!r}")
    from moe_mx.parallel import expert_parallel  # which takes seconds, for DTensor and FSDP2

    return expert_parallel
