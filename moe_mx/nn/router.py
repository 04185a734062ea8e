"""Choosing each token's experts, and keeping their loads even."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.library import define
from moe_mx.nn.experts import init_projection


class Logits(torch.autograd.Function):
    """x w^T in float32, without saving a float32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x, w)
        if x.is_cuda and x.dtype == w.dtype != torch.float32:
            return torch.mm(x, w.T, out_dtype=torch.float32)
        return x.float() @ w.float().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, w = ctx.saved_tensors
        grad = grad.to(x.dtype)
        want_dx, want_dw = ctx.needs_input_grad
        return grad @ w.to(x.dtype) if want_dx else None, grad.T @ x if want_dw else None


def _add_load(load: Tensor, counts: Tensor) -> None:
    load += counts


add_load_op = define("_add_load", _add_load, lambda load, counts: None, mutates=("load",))


class OnBackward(torch.autograd.Function):
    """Passes x through. When its gradient arrives, counts the load and starts the auxiliary loss's gradient.

    Activation checkpointing may run a forward twice, but its backward runs once.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, aux_loss: Tensor | None, counts: Tensor, load: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        ctx.load = load
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        add_load_op(ctx.load, ctx.saved_tensors[0])
        return grad, grad.new_ones((), dtype=torch.float32) if ctx.needs_input_grad[1] else None, None, None


class Router(nn.Module):
    """The gate of a `MoE`, which documents its arguments."""

    load: Tensor
    bias: Tensor | None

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
    ) -> None:
        super().__init__()
        checks.check_size("top_k", top_k, 1, num_experts)
        checks.check_choice("score", score, ("softmax", "sigmoid"))
        checks.check_choice("balance", balance, ("loss", "bias", None))
        if balance_rate is None:
            balance_rate = 1e-2 if balance == "loss" else 1e-3
        if not isinstance(balance_rate, int | float) or not 0 <= balance_rate < float("inf"):
            raise ValueError(f"balance_rate is {balance_rate!r}, but must be a number that is 0 or more")
        self.num_experts, self.top_k, self.score, self.normalize = num_experts, top_k, score, normalize
        self.balance, self.balance_rate = balance, balance_rate
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.register_buffer("load", torch.empty(num_experts, device=device, dtype=torch.int64), persistent=False)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if balance == "bias" else None
        self.register_buffer("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_projection(self.weight)
        self.load.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias, was_meta = self.bias, self.load.is_meta
        super()._apply(fn, recurse)
        # The bias moves in steps too small for 16 bits, so it stays float32 when the module is cast.
        if bias is not None and self.bias is not None and self.bias.dtype != torch.float32:
            self.bias = bias.to(self.bias.device)
        # No checkpoint holds the load, so nothing else would set it after `to_empty`.
        if was_meta:
            self.load.zero_()
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x: [tokens, H]. Returns expert ids and float32 weights [tokens, k], and all scores [tokens, E]."""
        dtype = checks.compute_dtype(x, "hidden", {"the router's weight": self.weight})
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            logits = Logits.apply(x.to(dtype), self.weight.to(dtype))
        scores = logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()
        index = (scores if self.bias is None else scores + self.bias).detach().topk(self.top_k).indices
        weights = scores.gather(1, index)
        return index, _normalized(weights) if self.normalize else weights, scores

    def track(self, x: Tensor, index: Tensor, scores: Tensor) -> Tensor:
        """Returns x, tied to this batch's balancing: see `OnBackward`."""
        ids = index.flatten()
        counts = ids.new_zeros(self.num_experts).scatter_add(0, ids, torch.ones_like(ids))
        aux_loss = self._aux_loss(counts, scores) if self.balance == "loss" else None
        return OnBackward.apply(x, aux_loss, counts, self.load)

    def _aux_loss(self, counts: Tensor, scores: Tensor) -> Tensor:
        """The Switch Transformer loss, 1 when loads are even and E when one expert takes all, times the rate."""
        share, mean_score = self._means(counts, _normalized(scores))
        return self.balance_rate * self.num_experts * (share * mean_score).sum()

    def _means(self, counts: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each expert's share of the batch's slots, and its mean score."""
        tokens = max(scores.shape[0], 1)
        return counts / (tokens * self.top_k), scores.sum(0) / tokens

    @torch.no_grad()
    def update_balance(self) -> Tensor:
        load = self.load.clone()
        self.load.zero_()
        if self.bias is not None:
            self.bias += self.balance_rate * (load.sum() - load * self.num_experts).sign()
        return load

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, score={self.score!r}, balance={self.balance!r}"


def _normalized(scores: Tensor) -> Tensor:
    # Sigmoid scores can all underflow to zero.
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-18)
