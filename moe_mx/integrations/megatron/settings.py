"""What a Megatron `TransformerConfig` asks of the experts: their activation, and settings that must be refused."""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from torch import Tensor

from moe_mx.kernels.activations import Activation

# A setting whose name matches may bear on the experts. It must keep its default unless it is known below.
SUSPECT = re.compile("activation_func|glu|moe_|expert|mlp|ffn|relu|bias|kitchen|batch_invariant_mode")

IMPLEMENTED = re.compile(
    """activation_func(_clamp_value|_tanh_clamp_scale(_linear)?)? | use_te_activation_func | glu_linear_offset
    | add_bias_linear | moe_(ffn_hidden_size|latent_size|apply_probs_on_input|mlp_glu_interleave_size)
    | num_moe_experts | expert_(model|tensor)_parallel_size""",
    re.VERBOSE,
)

# These belong to the router, the dispatcher, the shared expert or other layers, or choose between Megatron's own
# kernels for the same result.
HARMLESS = re.compile(
    r"""moe_(router|shared_expert|shortcut|hybridep|deepep|flex_dispatcher|token|permute|layer|single_grouped)_\w+
    | moe_(aux_loss_coeff|z_loss_coeff|input_jitter_eps|grad_scale_func|enable_routing_replay|num_hash_layers)
    | moe_(enable_deepep|per_layer_logging|expert(_rank)?_capacity_factor|pad_expert_input_to_capacity)
    | moe_(grouped_gemm|use_legacy_grouped_gemm|use_grouped_tensor|use_norm_before_up_proj|extended_tp)
    | moe_(pad_experts_for_cuda_graph_inference|ep_invariant_combine|paged_stash_\w+|megakernel_backend_config)
    | hash_moe_vocab_size | overlap_moe_expert_parallel_comm | use_grouped_gemm_for_(shared_expert|dense_mlp)
    | ffn_hidden_size | mlp_chunks_for_\w+ | add_qkv_bias | bias_(activation|dropout)_fusion | dsa_\w+ | inference_\w+
    | activation_func_fp8_input_store | use_fused_weighted_squared_relu | use_kitchen(_attention)?
    | kitchen_attention_backend | gtp_expert_remat_nccl_ub | expert_tensor_parallel_num_weight_shards""",
    re.VERBOSE,
)


def check_settings(config: Any, ignore: Collection[str]) -> None:
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if not SUSPECT.search(name) or IMPLEMENTED.fullmatch(name) or HARMLESS.fullmatch(name) or name in ignore:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if value != default:
            raise NotImplementedError(
                f"{name} is {value!r}, which moe_mx's experts do not implement: leave it at its default, or if it "
                f'has no bearing on them, add "ignore": ["{name}"] to the params of their ModuleSpec'
            )


@dataclasses.dataclass(frozen=True)
class PlainActivation:
    """Any activation that a config can describe, in plain torch."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    block: int | None  # gate and up alternate in blocks of this size
    limit: float | None
    offset: float
    soft_limit: float | None
    soft_limit_of_up: float | None

    def __call__(self, h: Tensor) -> Tensor:
        if not self.gated:
            return self.function(_soft_clamp(h, self.soft_limit))
        blocks = h.unflatten(1, (-1, 2, self.block or h.shape[1] // 2))
        gate, up = blocks[:, :, 0].flatten(1), blocks[:, :, 1].flatten(1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        # A soft limit bounds the linear factor of SiLU, and leaves its sigmoid alone.
        gate = self.function(gate) if self.soft_limit is None else _soft_clamp(gate, self.soft_limit) * gate.sigmoid()
        return gate * (_soft_clamp(up, self.soft_limit_of_up) + self.offset)


def _soft_clamp(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else (torch.tanh(x.float() / limit) * limit).to(x.dtype)


FUSABLE: dict[object, dict[str, Any]] = {
    F.silu: {"function": "silu"},
    F.gelu: {"function": "gelu"},
    F.relu: {"function": "relu"},
    activations.squared_relu: {"function": "relu2"},
    activations.fast_gelu: {"function": "gelu_tanh"},
    activations.quick_gelu: {"function": "silu", "alpha": 1.702},
    fused_bias_geglu.quick_gelu: {"function": "silu", "alpha": 1.702},
}


def activation_of(config: Any) -> Callable[[Tensor], Tensor]:
    """An `Activation`, which runs fused, wherever one computes the same."""
    function, gated = config.activation_func, config.gated_linear_unit
    if config.use_te_activation_func and function is F.gelu:
        function = activations.fast_gelu  # Transformer Engine's GELU is the tanh approximation
    block = getattr(config, "moe_mlp_glu_interleave_size", None) if gated else None
    limit, offset = (config.activation_func_clamp_value, config.glu_linear_offset) if gated else (None, 0.0)
    soft_limit = getattr(config, "activation_func_tanh_clamp_scale", None)
    if function in FUSABLE and soft_limit is None and block in (None, 1):
        return Activation(**FUSABLE[function], gated=gated, interleaved=block == 1, limit=limit, offset=offset)
    of_up = getattr(config, "activation_func_tanh_clamp_scale_linear", None)
    return PlainActivation(function, gated, block, limit, offset, soft_limit, of_up)
