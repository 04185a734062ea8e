"""The forward of an experts module whose parameters are sharded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_mx import checks
from moe_mx.config import DEFAULT, Config, encode, resolve
from moe_mx.functional.mlp import check_routing, why_unfused
from moe_mx.integrations.adapter import is_transposed
from moe_mx.integrations.conversion import runs_in_mxfp8
from moe_mx.kernels.activations import SWIGLU
from moe_mx.nn.experts import Experts
from moe_mx.nn.reading import mlp_of
from moe_mx.parallel.fused import Options, ShardedFusedExperts
from moe_mx.parallel.plan import Placement, announce_failure, make_plan
from moe_mx.parallel.unfused import run_unfused


def config_of(module: Any) -> Config | None:
    """None for experts that are not known to run in MXFP8."""
    if isinstance(module, Experts):
        return module.config if type(module).forward is Experts.forward else None
    return getattr(module, "moe_mx_config", DEFAULT) if runs_in_mxfp8(module) else None


def is_fused(module: nn.Module) -> bool:
    """Whether the module, unsharded, runs as the fused layer."""
    if isinstance(module, Experts):
        plain = module.activation == SWIGLU and not module.has_bias
        return plain and (config := config_of(module)) is not None and config.wgrad == "mxfp8"
    mlp = mlp_of(module)
    return mlp is not None and not why_unfused(mlp) and mlp.activation == SWIGLU and mlp.up.bias is None


def _local(tensor: Tensor) -> Tensor:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.flatten(1, 2) if local.ndim == 4 else local


@dataclass(eq=False)
class ShardedForward:
    """Takes the place of `module.forward`."""

    module: nn.Module
    placement: Placement
    wire: str
    layer: int  # the same number on every rank

    def _local_module(self) -> Any:
        """A stand-in for the module that has only this rank's experts, as plain tensors."""
        parameters: dict[str, Any] = {}
        for name, parameter in self.module.named_parameters():
            parameters[name] = _local(parameter)
            main_grad = getattr(parameter, "main_grad", None)
            if main_grad is not None and getattr(self.module, "use_main_grad", False):
                # Left attached, the DTensor would turn the gradient that it does not get into zeros.
                parameters[name] = parameters[name].detach().requires_grad_(parameter.requires_grad)
                parameters[name].main_grad = _local(main_grad)
        local = object.__new__(type(self.module))
        vars(local).update(vars(self.module), _parameters=parameters, num_experts=self.placement.local_experts)
        del local.forward
        return local

    def _check(self, local: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> torch.dtype:
        """Returns the dtype that the experts compute in."""
        down = local.down_proj
        shape = {"tokens": None, "hidden_size": down.shape[2 if is_transposed(local) else 1]}
        checks.check_tensor("hidden", hidden, shape, device=down.device)
        check_routing(hidden, index, weights)
        if self.placement.chunks > 1 and not is_fused(local):
            raise ValueError(f"chunks is {self.placement.chunks}, but must be 1 for experts that are not fused")
        if not isinstance(local, Experts):
            return checks.compute_dtype(down, "down_proj", {})
        for weight in local.mlp()[:2]:
            if weight.main_grad is not None:
                shape = dict(zip(("local experts", "out", "in"), weight.shape, strict=True))
                checks.check_main_grad(weight.main_grad, shape, down.device)
        return checks.compute_dtype(hidden, "hidden", dict(local.named_parameters()) if config_of(local) else {})

    # Message sizes depend on the data, so the compiler stops here.
    @torch.compiler.disable
    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        local = self._local_module()
        device, config = local.down_proj.device, config_of(local)
        try:
            dtype = self._check(local, hidden, top_k_index, top_k_weights)
            mlp = mlp_of(local) if is_fused(local) else None
        except (TypeError, ValueError) as error:
            announce_failure(error, self.placement, device)
        settings, training = resolve(encode(config or DEFAULT), device), torch.is_grad_enabled()
        auto = config is not None and config.wgrad == "mxfp8"
        quantized = settings if self.wire == "mxfp8" or (self.wire == "auto" and auto) else None
        call = {
            "the layer": self.layer,
            "k": top_k_index.shape[1],
            "the dtype": dtype,
            "config": config,
            "torch.is_grad_enabled()": training,
            "the parameters' requires_grad": [p.requires_grad for p in local._parameters.values()],
        }
        wanted = training and hidden.requires_grad, training and top_k_weights.requires_grad
        plan, ids, wanted = make_plan(top_k_index, self.placement, call, wanted, settings.backend)
        # A gradient that one rank needs is computed by all.
        x, weights = (
            t.detach().requires_grad_() if needed and not t.requires_grad else t
            for t, needed in zip((hidden, top_k_weights.float().contiguous()), wanted, strict=True)
        )
        if mlp is None:
            y = run_unfused(local.forward, x, weights, ids, plan, quantized, dtype)
        else:
            options = Options(settings, quantized, dtype, (mlp.up.main_grad, mlp.down.main_grad))
            y = ShardedFusedExperts.apply(x, weights, mlp.up.master, mlp.down.master, ids, plan, options)
        return y if isinstance(local, Experts) else y.to(hidden.dtype)
