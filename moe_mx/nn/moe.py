"""A whole Mixture-of-Experts layer."""

from typing import Literal

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config
from moe_mx.nn.experts import Experts
from moe_mx.nn.router import Router


class MoE(nn.Module):
    """A router and SwiGLU experts, mapping [..., H] to [..., H].

    score: how logits become scores, in float32.
    normalize: whether a token's k weights are scaled to sum to 1. By default they are, unless `top_k` is 1,
        where that would leave the router without a gradient.
    shared_intermediate_size: the width of an expert that sees every token; 0 for none.
    balance: "loss" makes backward add the gradient of `balance_rate` (0.01) times the auxiliary load-balancing loss.
        "bias" steers the choice of experts by a bias, which `update_balance` moves by `balance_rate` (0.001).
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        config: Config | None = None,
        score: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool | None = None,
        shared_intermediate_size: int = 0,
        balance: Literal["loss", "bias"] | None = None,
        balance_rate: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("shared_intermediate_size", shared_intermediate_size, 0, checks.MAX_WIDTH // 2)
        self.hidden_size = hidden_size
        self.experts = Experts(num_experts, hidden_size, intermediate_size, config=config, device=device, dtype=dtype)
        normalize = top_k != 1 if normalize is None else normalize
        self.router = Router(hidden_size, num_experts, top_k, score, normalize, balance, balance_rate, device, dtype)
        self.shared_expert = (
            Experts(1, hidden_size, shared_intermediate_size, config=config, device=device, dtype=dtype)
            if shared_intermediate_size
            else None
        )

    def forward(self, hidden: Tensor) -> Tensor:
        checks.check_tensor("hidden", hidden, None, device=self.router.weight.device)
        if hidden.ndim == 0 or hidden.shape[-1] != self.hidden_size:
            raise ValueError(f"hidden has shape {list(hidden.shape)}, but must be [..., {self.hidden_size}]")
        x = hidden.reshape(-1, self.hidden_size)
        index, weights, scores = self.router(x)
        # Balancing rides on the routing weights, which are small, unless no gradient will reach them.
        if self.training and weights.requires_grad:
            weights = self.router.track(weights, index, scores)
        y = self.experts(x, index, weights)
        if self.training and y.requires_grad and not weights.requires_grad:
            y = self.router.track(y, index, scores)
        if self.shared_expert is not None:
            y = y + self.shared_expert(x, index.new_zeros(x.shape[0], 1), weights.new_ones(x.shape[0], 1))
        return y.view(hidden.shape)

    def update_balance(self) -> Tensor:
        """Call after each optimizer step. Moves the bias, if there is one, and restarts the count of the load.

        Returns int64 [E]: the tokens each expert took in the backward passes since the last call.
        """
        return self.router.update_balance()
