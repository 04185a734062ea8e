"""torchtitan 0.3's routed experts as our fused layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torchtitan.config.override import derive
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
from torchtitan.overrides.fused_swiglu import FusedGroupedExperts, fused_grouped_experts

import moe_mx
from moe_mx.formats.weight import Weight
from moe_mx.functional.mlp import MLP, expert_mlp, sorted_expert_mlp
from moe_mx.integrations.torchtitan import subclass
from moe_mx.kernels.activations import Activation

INTERLEAVED_SWIGLU = Activation("silu", interleaved=True)


def _local(parameter: Tensor) -> Tensor:
    """This rank's part, in the dtype that torchtitan's own experts compute in."""
    return (parameter.to_local() if isinstance(parameter, DTensor) else parameter).bfloat16()


def _local_region(run: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Tells torchtitan's checker of shardings that `run` involves no other rank, and gives each its own result."""
    if torch.compiler.is_compiling() or not spmd_types.is_type_checking():
        return run(x, *arguments)
    with spmd_types.no_typecheck():
        y = run(x, *arguments)
    spmd_types.assert_type(y, spmd_types.V)
    return y


class _Fused:
    """Replaces the forward of `FusedGroupedExperts`."""

    def _mlp(self: Any) -> MLP:
        up, down = Weight(_local(self.w13).flatten(1, 2)), Weight(_local(self.w2_EDF))
        return MLP(up, down, INTERLEAVED_SWIGLU, self.moe_mx_config)

    def forward(
        self, x_RD: Tensor, num_tokens_per_expert_E: Tensor, routing: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Takes rows sorted by expert, or with `routing`, tokens and their experts' ids and weights."""
        x, mlp = x_RD.bfloat16(), self._mlp()
        if routing is not None:
            return _local_region(expert_mlp, x, *routing, mlp).type_as(x_RD)
        offs = num_tokens_per_expert_E.cumsum(0, dtype=torch.int32)
        return _local_region(sorted_expert_mlp, x, offs, None, mlp).type_as(x_RD)


class _FusedGptOss(_Fused):
    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.moe_mx_activation = Activation(interleaved=True, alpha=1.702, limit=self.swiglu_limit, offset=1)

    def _mlp(self: Any) -> MLP:
        weight, bias = self.mlp2_weight_EDF, _local(self.mlp2_bias_ED)
        if isinstance(weight, DTensor) and "tp" in (axes := weight.device_mesh.mesh_dim_names or ()):
            # The results of these ranks are summed, so each adds its share of the bias. Each keeps the whole gradient.
            share = bias.detach() / weight.device_mesh.size(axes.index("tp"))
            bias = share + (bias - bias.detach())
        up = Weight(_local(self.mlp1_weight_EGD), _local(self.mlp1_bias_EG))
        return MLP(up, Weight(_local(weight), bias), self.moe_mx_activation, self.moe_mx_config)


def _mixin_for(parent: type) -> type:
    if (parent.__module__, parent.__name__) == ("torchtitan.models.gpt_oss.moe", "GptOssGroupedExperts"):
        return _FusedGptOss
    if parent is not FusedGroupedExperts:
        raise ValueError(
            f"fused_experts does not know what {parent.__name__} computes: remove the converter that put it in the "
            "recipe, or use the override moe_mx.integrations.torchtitan.experts, which replaces only the GEMMs"
        )
    return _Fused


class MoeMxRoutedExperts(RoutedExperts):
    """Without expert parallelism, our layer sorts the tokens too. With it, torchtitan's dispatcher does."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    # torchtitan's shardings go by these names.
    def forward(
        self, x_BLD: Tensor, topk_scores_BLK: Tensor, topk_expert_ids_BLK: Tensor, num_local_tokens_per_expert_E: Tensor
    ) -> Tensor:
        if getattr(self.token_dispatcher, "ep_mesh", None) is not None:
            return super().forward(x_BLD, topk_scores_BLK, topk_expert_ids_BLK, num_local_tokens_per_expert_E)
        routing = topk_expert_ids_BLK.flatten(0, 1), topk_scores_BLK.flatten(0, 1)
        return self.inner_experts(x_BLD.flatten(0, 1), num_local_tokens_per_expert_E, routing).view(x_BLD.shape)


def fused_config(cfg: Any, config: moe_mx.Config) -> Any:
    if cfg._owner is not RoutedExperts:
        raise ValueError(f"fused_experts would drop what {cfg._owner.__name__} adds to RoutedExperts")
    inner = cfg.inner_experts
    if inner._owner is GroupedExperts:
        inner = fused_grouped_experts(inner)  # one parameter for gate and up, saved under the stock keys
    inner = derive(inner, subclass(_mixin_for(inner._owner), inner._owner).Config, moe_mx_config=config)
    return derive(cfg, MoeMxRoutedExperts.Config, inner_experts=inner)
