"""A router's auxiliary losses, before their rates.

`scores` are [tokens, E] and sum to 1 for each token. `mask` is bool [tokens], false for padding, or None.
"""

import torch
from torch import Tensor


def count_slots(index: Tensor, experts: int) -> Tensor:
    """Maps ids [..., slots] to each expert's count [..., E]. Unused slots, whose id is E, are left out."""
    bins = index.new_zeros(*index.shape[:-1], experts + 1)
    return bins.scatter_add(-1, index.clamp(0, experts), torch.ones_like(index))[..., :experts]


def count_tokens(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores.new_full((), scores.shape[0], dtype=torch.int64) if mask is None else mask.sum()


def _real(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask[:, None]


def balance_loss(scores: Tensor, mask: Tensor | None, load: Tensor, tokens: Tensor) -> Tensor:
    """The Switch Transformer's: 1 when `load` [E] is even, and E when one expert takes all."""
    share = load / load.sum().clamp(min=1)
    return (share * _real(scores, mask).sum(0)).sum() * (scores.shape[1] / tokens)


def sequence_loss(scores: Tensor, mask: Tensor | None, top_k: int, length: int) -> Tensor:
    """DeepSeek-V3's: the mean of each sequence's own balance loss, had its tokens taken their best scores."""
    experts = scores.shape[1]
    shape = scores.shape[0] // max(length, 1), length
    index = scores.detach().topk(top_k).indices
    if mask is not None:
        index = index.masked_fill(~mask[:, None], experts)
    load = count_slots(index.view(shape[0], length * top_k), experts)
    slots = load.sum(1)
    each = (load * _real(scores, mask).view(*shape, experts).sum(1)).sum(1) / slots.clamp(min=1).float().square()
    return each.sum() * (experts * top_k / (slots > 0).sum().clamp(min=1))


def z_loss(logits: Tensor, mask: Tensor | None) -> Tensor:
    """ST-MoE's: the mean square of each token's log-sum-exp."""
    return _real(logits.logsumexp(-1, keepdim=True).square(), mask).sum() / count_tokens(logits, mask).clamp(min=1)
