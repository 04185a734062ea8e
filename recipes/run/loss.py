"""Cross-entropy, summed over tokens, with only a few rows of logits in float32 at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_mx.recipes.data.corpus import IGNORED

CHUNK = 1 << 27  # logits at a time: 512 MiB in float32


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of the logits hidden @ weight.T, which never exist whole. Every target counts."""
    return HeadLoss.apply(hidden.flatten(0, -2), weight, targets.flatten(), torch.is_grad_enabled())


class HeadLoss(torch.autograd.Function):
    """The loss is a scalar, so forward can take each chunk's gradients while it has the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden, d_weight = [], torch.zeros_like(weight, dtype=torch.float32) if differentiate else None
        rows = max(CHUNK // len(weight), 1)
        for x, wanted in zip(hidden.split(rows), targets[:, None].split(rows), strict=True):
            logits = x @ weight.T
            log_p = logits.log_softmax(1, dtype=torch.float32)
            chosen = log_p.gather(1, wanted)
            total -= chosen.sum()
            if d_weight is not None:
                # Softmax less the one-hot target. p - 1 is taken in float32, since bf16 would round it away.
                d_logits = torch.exp(log_p, out=logits).scatter_(1, wanted, chosen.expm1().to(logits.dtype))
                d_hidden.append(d_logits @ weight)
                d_weight += d_logits.T @ x
        if d_weight is not None:
            ctx.save_for_backward(torch.cat(d_hidden), d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return (d_hidden.float() * grad).to(d_hidden.dtype), (d_weight * grad).to(d_hidden.dtype), None, None


def logits_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """For a model that makes its own logits. Backward converts each chunk to float32 again."""
    rows = max(CHUNK // logits.shape[-1], 1)
    chunks = zip(logits.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    return torch.stack([checkpoint(_cross_entropy, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
