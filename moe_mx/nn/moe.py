"""A whole Mixture-of-Experts layer."""

import copy
import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config
from moe_mx.nn.balancer import Balancer, balancers
from moe_mx.nn.experts import Experts
from moe_mx.nn.router import Router
from moe_mx.torch_internals import reshaped_apart

MASKS = (torch.bool, torch.uint8, torch.int32, torch.int64)


class MoE(nn.Module):
    """A router and its experts, mapping [..., H] to [..., H].

    activation, bias: those of `Experts`, for the shared expert too.
    score: how logits become scores, in float32.
    normalize: whether a token's k weights are scaled to sum to 1. By default they are, unless `top_k` is 1,
        where that would leave the router without a gradient.
    routed_scale: multiplies those weights.
    groups, top_groups: the experts form equal groups, and a token chooses within its `top_groups` best.
    router_bias: adds a trained bias to the logits.
    router_dtype: `torch.float32` keeps the router's parameters and product in float32, through casts and autocast.
    router: a module that chooses in place of ours. It maps (hidden, bias) to (ids, weights, logits).
    shared_intermediate_size: the width of an expert that sees every token; 0 for none.
    balance: "loss" gives `add_router_losses` the auxiliary load-balancing loss, times `balance_rate` (0.01).
        "bias" steers the choice of experts by a bias, which `update_balance` moves by `balance_rate` (0.001).
    balance_over: with "step", that loss evens out the load of all micro-batches since `update_balance`.
    sequence_loss_rate, z_loss_rate: the coefficients of two more auxiliary losses.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Callable[[Tensor], Tensor] = "swiglu",
        bias: bool = False,
        config: Config | None = None,
        score: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool | None = None,
        routed_scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        router_bias: bool = False,
        router_dtype: torch.dtype | None = None,
        router: nn.Module | None = None,
        shared_intermediate_size: int = 0,
        balance: Literal["loss", "bias"] | None = None,
        balance_rate: float | None = None,
        balance_over: Literal["micro_batch", "step"] = "micro_batch",
        sequence_loss_rate: float = 0.0,
        z_loss_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("shared_intermediate_size", shared_intermediate_size, 0, checks.MAX_WIDTH // 2)
        if router is not None:
            if not isinstance(router, nn.Module):
                raise TypeError(f"router is a {type(router).__name__}, but must be a torch.nn.Module")
            if normalize is not None or routed_scale != 1 or groups != 1 or router_bias or router_dtype:
                raise ValueError(
                    "router chooses and weighs the experts itself, so normalize, routed_scale, groups, router_bias "
                    "and router_dtype would have no effect: leave them out"
                )
        self.hidden_size = hidden_size
        experts = functools.partial(Experts, bias=bias, config=config, device=device, dtype=dtype)
        self.experts = experts(num_experts, hidden_size, intermediate_size, activation=activation)
        self.router = Router(
            hidden_size,
            num_experts,
            top_k,
            score,
            top_k != 1 if normalize is None else normalize,
            balance,
            balance_rate,
            device,
            dtype,
            groups=groups,
            top_groups=top_groups,
            routed_scale=routed_scale,
            router_bias=router_bias,
            router_dtype=router_dtype,
            balance_over=balance_over,
            sequence_loss_rate=sequence_loss_rate,
            z_loss_rate=z_loss_rate,
            custom=router,
        )
        # A module's parameters would otherwise stand twice in the state_dict.
        of_shared = copy.deepcopy(activation) if isinstance(activation, nn.Module) else activation
        self.shared_expert = (
            experts(1, hidden_size, shared_intermediate_size, activation=of_shared)
            if shared_intermediate_size
            else None
        )

    def forward(self, hidden: Tensor, mask: Tensor | None = None, top_k_index: Tensor | None = None) -> Tensor:
        """hidden: [..., H], whose last dimension but one is a sequence.

        mask: [...], false or 0 for padding, which reaches no expert, counts towards nothing and gives zeros.
        top_k_index: [..., k] or [tokens, k], the experts to use. The router still gives their weights.
        """
        checks.check_tensor("hidden", hidden, None)
        if hidden.ndim == 0 or hidden.shape[-1] != self.hidden_size:
            raise ValueError(f"hidden has shape {list(hidden.shape)}, but must be [..., {self.hidden_size}]")
        k = self._balancer().top_k
        checks.check_size("hidden's tokens times top_k", hidden.numel() // self.hidden_size * k, 0, checks.MAX_ROWS)
        x = hidden.reshape(-1, self.hidden_size)
        if mask is not None:
            mask = _for_each_token("mask", mask, hidden, (), MASKS).bool()
        if top_k_index is not None:
            top_k_index = _for_each_token("top_k_index", top_k_index, hidden, (k,), (torch.int64, torch.int32)).long()

        index, weights, _ = self.router(x, mask, top_k_index, hidden.shape[-2] if hidden.ndim > 1 else 1)
        shared: list[Tensor] = []

        def run_shared_expert() -> None:
            if self.shared_expert is not None:
                ids = index.new_zeros(x.shape[0], 1) if mask is None else (~mask[:, None]).long()
                shared.append(self.shared_expert(x, ids, weights.new_ones(x.shape[0], 1)))

        # Sharded experts run it while their tokens travel.
        if self.shared_expert is not None and getattr(self.experts.forward, "takes_meanwhile", False):
            y = self.experts(x, index, weights, meanwhile=run_shared_expert)
        else:
            y = self.experts(x, index, weights)
            run_shared_expert()
        # The count of the load rides on the router's gradient, unless it has none.
        if self.training and y.requires_grad and not weights.requires_grad:
            y = self._balancer().count_on_backward(y, index)
        y = y + shared[0] if shared else y
        # No autograd view: an in-place change to one would drop the hook that FSDP2 puts on a module's result.
        return y if hidden.ndim == 2 else reshaped_apart(y, hidden.shape)

    def _balancer(self) -> Balancer:
        """The router, inside whatever wraps it. PEFT puts a copy that it trains after the original."""
        return balancers(self.router)[-1]

    def losses(self) -> dict[str, Tensor]:
        """The auxiliary losses of the latest forward pass in training mode, before their rates and without gradients.

        The keys are those of "balance", "sequence" and "z" that are switched on.
        """
        balancer = self._balancer()
        names = balancer.loss_rates()
        return dict(zip(names, balancer.latest_losses[1:].clone(), strict=False)) if names else {}

    def load(self) -> Tensor:
        """int64 [E]: how many of this rank's tokens each expert has taken since `update_balance`."""
        return self._balancer().load.clone()

    def update_balance(self) -> Tensor:
        """Call after each optimizer step. Moves the bias, if there is one, and restarts the count of the load.

        Returns int64 [E]: the tokens each expert took in the backward passes since the last call.
        """
        return self._balancer().update_balance()


def _for_each_token(
    name: str, value: Tensor, hidden: Tensor, each: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    """`value` as [tokens, *each]."""
    checks.check_tensor(name, value, None, dtypes, hidden.device)
    like_hidden, flat = (*hidden.shape[:-1], *each), (hidden.numel() // hidden.shape[-1], *each)
    if tuple(value.shape) != like_hidden and tuple(value.shape) != flat:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but must be {list(like_hidden)}, as hidden is {list(hidden.shape)}"
        )
    return value.reshape(flat)
