"""A decoder-only language model whose every MLP is a `moe_mx.MoE`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_mx.config import Config
from moe_mx.nn.balancer import set_router_loss_factor
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.nn.moe import MoE
from moe_mx.recipes.run.loss import head_loss
from moe_mx.recipes.scratch.preset import Shape

ROPE_BASE = 10_000
NORM_EPS = 1e-6


def rotations(length: int, head_size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines of rotary position embeddings, each [length, 1, head_size]."""
    frequencies = ROPE_BASE ** -(torch.arange(0, head_size, 2, device=like.device) / head_size)
    angles = torch.arange(length, device=like.device)[:, None, None] * frequencies
    cos, sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


class Attention(nn.Module):
    """Causal grouped-query attention. Normalizing queries and keys keeps it stable at high learning rates."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = shape.heads, shape.kv_heads, shape.hidden_size // shape.heads
        self.qk = nn.Linear(shape.hidden_size, (self.heads + self.kv_heads) * self.head_size, bias=False)
        self.v = nn.Linear(shape.hidden_size, self.kv_heads * self.head_size, bias=False)
        self.out = nn.Linear(shape.hidden_size, shape.hidden_size, bias=False)
        self.qk_norm = nn.RMSNorm(self.head_size, NORM_EPS)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x: [sequences, length, hidden]."""
        qk = self.qk_norm(self.qk(x).unflatten(2, (-1, self.head_size)))
        qk = torch.addcmul(qk * cos, qk.unflatten(3, (2, -1)).flip(3).flatten(3), sin)
        q, k = (part.transpose(1, 2) for part in qk.split([self.heads, self.kv_heads], 2))
        v = self.v(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.kv_heads < self.heads)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Shape, config: Config | None, micro_batches: int = 1) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.hidden_size, NORM_EPS)
        self.attention = Attention(shape)
        self.moe_norm = nn.RMSNorm(shape.hidden_size, NORM_EPS)
        self.moe = MoE(
            shape.hidden_size,
            shape.intermediate_size,
            shape.num_experts,
            shape.top_k,
            config=config,
            score=shape.score,
            shared_intermediate_size=shape.shared_intermediate_size,
            balance=shape.balance,
            groups=shape.groups,
            top_groups=shape.top_groups or None,
            routed_scale=shape.routed_scale,
            router_bias=shape.router_bias,
            balance_rate=shape.balance_rate or None,
            balance_over=shape.balance_over,
            sequence_loss_rate=shape.sequence_loss_rate,
            z_loss_rate=shape.z_loss_rate,
        )
        set_router_loss_factor(self.moe, 1 / micro_batches)
        # Changing the class draws no random numbers, so both precisions start from the same weights.
        for experts in (self.moe.experts, self.moe.shared_expert):
            if config is None and experts is not None:
                experts.__class__ = Bf16Experts

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    """Maps tokens [sequences, length] to logits, or with targets to the summed loss. No `config` means bf16 experts.

    `prepare` receives each block as soon as it exists, so that a model too large for one GPU can be sharded in time.
    """

    def __init__(
        self,
        shape: Shape,
        config: Config | None,
        micro_batches: int = 1,
        recompute: bool = False,
        prepare: Callable[[Block], None] = lambda block: None,
    ) -> None:
        super().__init__()
        self.head_size, self.recompute = shape.hidden_size // shape.heads, recompute
        self.embedding = nn.Embedding(shape.vocab_size, shape.hidden_size)
        self.blocks = nn.ModuleList()
        for _ in range(shape.layers):
            block = Block(shape, config, micro_batches)
            prepare(block)
            self.blocks.append(block)
        self.norm = nn.RMSNorm(shape.hidden_size, NORM_EPS)
        self.head = nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        x = self.embedding(tokens)
        cos, sin = rotations(tokens.shape[1], self.head_size, x)
        for block in self.blocks:
            x = checkpoint(block, x, cos, sin, use_reentrant=False) if self.recompute else block(x, cos, sin)
        x = self.norm(x)
        return self.head(x) if targets is None else head_loss(x, self.head.weight, targets)
