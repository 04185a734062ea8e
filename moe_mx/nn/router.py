"""Choosing each token's experts."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.nn.balancer import Balancer
from moe_mx.nn.experts import init_projection
from moe_mx.nn.on_backward import count_when_run


class Logits(torch.autograd.Function):
    """x w in float32, multiplied in w's dtype, without saving a float32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        if x.is_cuda and x.dtype == w.dtype != torch.float32:
            return torch.mm(x, w, out_dtype=torch.float32)
        return x.float() @ w.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, w = ctx.saved_tensors
        grad = grad.to(w.dtype)
        want_dx, want_dw = ctx.needs_input_grad
        return (grad @ w.T).to(x.dtype) if want_dx else None, (grad.T @ x.to(w.dtype)).T if want_dw else None


class Router(Balancer):
    """The gate of a `MoE`, which documents its arguments."""

    weight: nn.Parameter  # None beside `custom`
    logit_bias: nn.Parameter | None
    custom: nn.Module | None

    # Pickles from before an option existed find its default here.
    groups = top_groups = 1
    routed_scale = 1.0

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        score: Literal["softmax", "sigmoid"],
        normalize: bool,
        balance: Literal["loss", "bias"] | None,
        balance_rate: float | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        *,
        groups: int = 1,
        top_groups: int | None = None,
        routed_scale: float = 1.0,
        router_bias: bool = False,
        router_dtype: torch.dtype | None = None,
        balance_over: Literal["micro_batch", "step"] = "micro_batch",
        sequence_loss_rate: float = 0.0,
        z_loss_rate: float = 0.0,
        custom: nn.Module | None = None,
    ) -> None:
        super().__init__(
            num_experts, top_k, balance, balance_rate, balance_over, sequence_loss_rate, z_loss_rate, device
        )
        checks.check_choice("score", score, ("softmax", "sigmoid"))
        checks.check_choice("router_bias", router_bias, (False, True))
        checks.check_choice("router_dtype", router_dtype, (None, torch.float32))
        if not isinstance(routed_scale, int | float) or not 0 < routed_scale < math.inf:
            raise ValueError(f"routed_scale is {routed_scale!r}, but must be a number above 0")
        self.score, self.normalize, self.routed_scale = score, normalize, routed_scale
        self.groups, self.top_groups = groups, _checked_top_groups(num_experts, top_k, groups, top_groups)
        self.keeps_float32 = router_dtype is not None

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=router_dtype or dtype))

        self.register_parameter("weight", parameter(num_experts, hidden_size) if custom is None else None)
        self.register_parameter("logit_bias", parameter(num_experts) if router_bias else None)
        self.custom = custom
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.custom is None:
            init_projection(self.weight)
        for tensor in (self.logit_bias, self.bias):
            if tensor is not None:
                nn.init.zeros_(tensor)
        self.restart(self.load.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "custom"):
            self.custom = None
            self.register_parameter("logit_bias", None)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, index: Tensor | None = None, length: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns expert ids and float32 weights [tokens, k], and all scores [tokens, E].

        x: [tokens, H], in sequences of `length`. mask: bool [tokens]. index: int64 [tokens, k], the ids to replay.
        """
        if mask is not None:
            x = x.masked_fill(~mask[:, None], 0)  # padding may hold NaN, which would reach the weight's gradient
        weight_node = None
        if self.custom is None:
            weight = self.weight.T
            logits = self._logits(x, weight)
            scores = self._scores(logits)
            index, weights = self._choose(logits, scores) if index is None else self._replay(logits, scores, index)
            if self.routed_scale != 1:
                weights = weights * self.routed_scale
            weight_node = None if torch.compiler.is_compiling() else weight.grad_fn
        else:
            index, weights, logits = self._ask(self.custom, x, index)
            scores = self._scores(logits)
        if mask is not None:
            index, weights = index.masked_fill(~mask[:, None], self.num_experts), weights.masked_fill(~mask[:, None], 0)
        if not self.training:
            return index, weights, scores

        if self.loss_rates():
            shares = scores if self.score == "softmax" else _normalized(scores)
            weights = self.carry_losses(weights, index, logits, shares, mask, x.shape[0] if length is None else length)
        if weight_node is not None:
            # Only a pass that computes the weight's gradient runs this node, so one for the input's counts nothing.
            count_when_run(weight_node, self.load, index)
        elif weights.requires_grad:
            weights = self.count_on_backward(weights, index)
        return index, weights, scores

    def _logits(self, x: Tensor, weight: Tensor) -> Tensor:
        checks.check_tensor("hidden", x, None, device=weight.device)
        autocast = checks.autocast_dtype(x)
        if self.keeps_float32:
            weight = weight.float()
        elif autocast or weight.dtype not in (x.dtype, torch.float32):
            dtype = checks.compute_dtype(x, "hidden", {"the router's weight": weight})
            x, weight = x.to(dtype), weight.to(dtype)
        if autocast:
            with torch.autocast(x.device.type, enabled=False):
                logits = Logits.apply(x, weight)
        else:
            logits = Logits.apply(x, weight)
        return logits if self.logit_bias is None else logits + self.logit_bias

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()

    def _choose(self, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        bias, limited = self.float32_bias(), self.top_groups < self.groups
        source = self._weights_source(logits, scores)
        if bias is None and not limited:
            chosen, index = source.topk(self.top_k)
            return index, self._weights(chosen)
        merit = scores.detach() if bias is None else scores.detach() + bias
        if limited:
            merit = _within_top_groups(merit, self.groups, self.top_groups)
        index = merit.topk(self.top_k).indices
        return index, self._weights(source.gather(1, index))

    def _replay(self, logits: Tensor, scores: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        source, unused = self._weights_source(logits, scores), index == self.num_experts
        chosen = source.gather(1, index.clamp(0, self.num_experts - 1))
        nothing = torch.finfo(torch.float32).min if source is logits else 0
        return index, self._weights(chosen.masked_fill(unused, nothing)).masked_fill(unused, 0)

    def _weights_source(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Softmax scores scaled to sum to 1 are the softmax of the chosen logits, which takes fewer kernels."""
        return logits if self.normalize and self.score == "softmax" else scores

    def _weights(self, chosen: Tensor) -> Tensor:
        if not self.normalize:
            return chosen
        return chosen.softmax(-1) if self.score == "softmax" else _normalized(chosen)

    def _ask(self, custom: nn.Module, x: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        bias = self.float32_bias()
        result = custom(x, bias) if index is None else custom(x, bias, index)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"router returned a {type(result).__name__}, but must return (ids, weights, logits)")
        index, weights, logits = result
        slots: dict[str, int | None] = {"tokens": x.shape[0], "top_k": self.top_k}
        checks.check_tensor("the router's first result, the ids,", index, slots, (torch.int64, torch.int32), x.device)
        checks.check_tensor("the router's second result, the weights,", weights, slots, device=x.device)
        shape: dict[str, int | None] = {"tokens": x.shape[0], "num_experts": self.num_experts}
        checks.check_tensor("the router's third result, the logits,", logits, shape, device=x.device)
        return index.long(), weights.float(), logits.float()

    def extra_repr(self) -> str:
        later = ("groups", "top_groups", "routed_scale", "balance_over", "sequence_loss_rate", "z_loss_rate")
        names = ["top_k", "score", "balance", *(name for name in later if getattr(self, name) != getattr(Router, name))]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _checked_top_groups(num_experts: int, top_k: int, groups: int, top_groups: int | None) -> int:
    checks.check_size("groups", groups, 1, num_experts)
    if num_experts % groups:
        raise ValueError(f"groups is {groups}, but must divide num_experts, {num_experts}")
    if top_groups is None:
        if groups > 1:
            raise ValueError(f"groups is {groups}, so top_groups must say how many of them a token may use")
        return 1
    checks.check_size("top_groups", top_groups, 1, groups)
    if (reachable := top_groups * num_experts // groups) < top_k:
        raise ValueError(f"top_groups is {top_groups}, which leaves {reachable} experts, but top_k is {top_k}")
    return top_groups


def _within_top_groups(merit: Tensor, groups: int, top_groups: int) -> Tensor:
    """Rules out every expert outside a token's best groups. A group is as good as the sum of its best two."""
    grouped = merit.unflatten(1, (groups, merit.shape[1] // groups))
    of_groups = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
    barred = torch.ones_like(of_groups, dtype=torch.bool).scatter(1, of_groups.topk(top_groups).indices, False)
    return grouped.masked_fill(barred[..., None], -math.inf).flatten(1)


def _normalized(scores: Tensor) -> Tensor:
    # Sigmoid scores can all underflow to zero.
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-18)
