"""The module that takes the place of Megatron's experts."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.layers import _initialize_affine_weight_cpu
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, config_to_hold
from moe_mx.formats.weight import Weight
from moe_mx.functional.mlp import MLP, sorted_expert_mlp
from moe_mx.integrations.megatron.checkpoint import ExpertShards, Offset
from moe_mx.integrations.megatron.settings import activation_of, check_settings


class _AddedToMainGrad(torch.autograd.Function):
    """The identity on a weight whose gradient goes straight to its `main_grad`.

    Megatron's DDP starts a bucket's reduction from a hook that requires a `grad`, which it ignores if
    `grad_added_to_main_grad` is set. So backward sets that and returns an uninitialized stand-in.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Tensor | None:
        if not hasattr(ctx.weight, "grad_added_to_main_grad"):
            return None
        ctx.weight.grad_added_to_main_grad = True
        added_anyway = getattr(ctx.weight, "zero_out_wgrad", False)
        return torch.zeros_like(ctx.weight) if added_anyway else torch.empty_like(ctx.weight)


def _drop_extra_states(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.endswith("._extra_state")]:
        del state[key]


class Experts(MegatronModule):
    """Goes in a layer spec as `MoESubmodules.experts = ModuleSpec(Experts, params={"mx_config": ...})`.

    Parameters, for this rank's experts and its part of their width I: `fc1_weight` [E, I or 2 I, H], gate first, and
    `fc2_weight` [E, H, I]. `fc1_bias` and `fc2_bias` are flat, since Megatron exempts vectors from weight decay.
    ignore: names of settings in `config` that these experts do not know, and that have no bearing on them.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        submodules: object = None,
        *,
        pg_collection: Any,
        mx_config: Config | None = None,
        ignore: Collection[str] = (),
        name: str | None = None,
    ) -> None:
        super().__init__(config)
        check_settings(config, [ignore] if isinstance(ignore, str) else ignore)
        self.activation = activation_of(config)
        self.mx_config = config_to_hold(mx_config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group, self.dp_group = pg_collection.ep, pg_collection.expt_tp, pg_collection.expt_dp
        tp_size = self.tp_group.size()
        if config.moe_ffn_hidden_size % tp_size:
            raise ValueError(
                f"moe_ffn_hidden_size is {config.moe_ffn_hidden_size}, "
                f"but must be a multiple of expert_tensor_parallel_size, {tp_size}"
            )
        if config.add_bias_linear and tp_size > 1:
            raise ValueError("add_bias_linear needs expert_tensor_parallel_size=1, or every rank would add the bias")

        hidden, width = config.moe_latent_size or config.hidden_size, config.moe_ffn_hidden_size // tp_size
        if config.gated_linear_unit and width % (block := getattr(config, "moe_mlp_glu_interleave_size", None) or 1):
            raise ValueError(f"moe_mlp_glu_interleave_size is {block}, but must divide this rank's width, {width}")
        halves = 2 if config.gated_linear_unit else 1
        self.fc1_weight = self._parameter(num_local_experts, halves * width, hidden)
        self.fc2_weight = self._parameter(num_local_experts, hidden, width)
        self.fc1_bias = self._parameter(num_local_experts * halves * width) if config.add_bias_linear else None
        self.fc2_bias = self._parameter(num_local_experts * hidden) if config.add_bias_linear else None
        tensor_parallel.set_tensor_model_parallel_attributes(self.fc1_weight, True, 1, halves)
        tensor_parallel.set_tensor_model_parallel_attributes(self.fc2_weight, True, 2, 1)
        if self.fc1_bias is not None:
            tensor_parallel.set_tensor_model_parallel_attributes(self.fc1_bias, True, 0, halves)
        if config.perform_initialization:
            for fc1, fc2 in zip(self.fc1_weight.detach(), self.fc2_weight.detach(), strict=True):
                self._initialize(fc1, config.init_method, 0, halves)
                self._initialize(fc2, config.output_layer_init_method, 1, 1)
        self.register_load_state_dict_pre_hook(_drop_extra_states)

    def _parameter(self, *shape: int) -> nn.Parameter:
        device = None if self.config.use_cpu_initialization else torch.cuda.current_device()
        parameter = nn.Parameter(torch.zeros(shape, dtype=self.config.params_dtype, device=device))
        # False puts it in the buffer that DDP reduces over the ranks that hold the same experts.
        vars(parameter)["allreduce"] = (
            self.config.expert_model_parallel_size == 1
            and self.config.expert_tensor_parallel_size == self.config.tensor_model_parallel_size
            and getattr(self.config, "gtp_weight_remat_size", 1) == 1
        )
        return parameter

    def _initialize(self, weight: Tensor, method: Callable[[Tensor], object], tp_axis: int, stride: int) -> None:
        """One expert's matrix, from the random numbers that `SequentialMLP` would use for it."""
        if not self.config.use_cpu_initialization:
            with tensor_parallel.get_cuda_rng_tracker().fork(tensor_parallel.get_expert_parallel_rng_tracker_name()):
                method(weight)
            return
        whole = [size * (self.tp_group.size() if axis == tp_axis else 1) for axis, size in enumerate(weight.shape)]
        ranks = {"rank": self.tp_group.rank(), "world_size": self.tp_group.size()}
        _initialize_affine_weight_cpu(
            weight, *whole, weight.shape[tp_axis], tp_axis, method, stride, params_dtype=weight.dtype, **ranks
        )

    def _projection(self, weight: Any, bias: Tensor | None) -> Weight:
        bias = None if bias is None else bias.view(self.num_local_experts, -1)
        # Megatron's FSDP makes `main_grad` only during backward. It, and DDP with bf16 buffers, add `grad` themselves.
        main_grad = None if hasattr(weight, "__fsdp_param__") else getattr(weight, "main_grad", None)
        if self.config.gradient_accumulation_fusion and main_grad is not None and main_grad.dtype == torch.float32:
            return Weight(_AddedToMainGrad.apply(weight), bias, main_grad)
        return Weight(weight, bias)

    def forward(
        self, permuted_local_hidden_states: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor
    ) -> tuple[Tensor, None]:
        """Rows [rows, H] sorted by expert, each expert's count [E] and each row's routing weight [rows]."""
        x = permuted_local_hidden_states
        checks.check_tensor(
            "tokens_per_expert", tokens_per_expert, {"experts": self.num_local_experts}, (torch.int64, torch.int32)
        )
        offs = tokens_per_expert.cumsum(0, dtype=torch.int32)
        if offs.device != x.device:
            checks.check_offset_values(offs, len(x))
            offs = offs.to(x.device, non_blocking=True)
        up, down = self._projection(self.fc1_weight, self.fc1_bias), self._projection(self.fc2_weight, self.fc2_bias)
        mlp = MLP(up, down, self.activation, self.mx_config)
        if self.config.moe_apply_probs_on_input:
            return sorted_expert_mlp((x * permuted_probs[:, None]).to(x.dtype), offs, None, mlp), None
        return sorted_expert_mlp(x, offs, permuted_probs, mlp), None

    def backward_dw(self) -> None:
        """Megatron calls this to run delayed weight gradients. Backward has already computed these."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Offset, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The keys and layout of `SequentialMLP`, so that a distributed checkpoint of either loads into the other."""
        count, first = self.num_local_experts, self.ep_group.rank() * self.num_local_experts
        shards = ExpertShards(
            prefix,
            tuple(sharded_offsets),
            local=range(first, first + count),
            total=count * self.ep_group.size(),
            tp_rank=self.tp_group.rank(),
            tp_size=self.tp_group.size(),
            dp_rank=self.dp_group.rank(),
            singleton=(metadata or {}).get("singleton_local_shards", False),
        )
        state = shards.extra_states()
        for name, parameter in self.named_parameters():
            layer, kind = name.split("_")
            shape = tuple(parameter.shape[1:]) if kind == "weight" else (len(parameter) // count,)
            tp_axis = 1 if name == "fc2_weight" else 0
            gated = layer == "fc1" and self.config.gated_linear_unit
            state[prefix + name] = shards.tensor(f"linear_{layer}.{kind}", parameter, shape, tp_axis, gated)
        return state
