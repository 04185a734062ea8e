"""A small model, and the layouts that the tests put it in."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx import parallel

HIDDEN = 64


class Model(nn.Module):
    checkpointing = None  # the options of activation checkpointing, if it is on

    def __init__(self, experts=(4, 4), **options):
        super().__init__()
        config = moe_mx.Config(scales="strict")
        self.stem = nn.Linear(HIDDEN, HIDDEN)
        self.blocks = nn.ModuleList(
            moe_mx.MoE(HIDDEN, 64, count, 2, config=config, shared_intermediate_size=shared, **options)
            for count, shared in zip(experts, (0, 32), strict=True)
        )
        moe_mx.set_router_loss_factor(self, 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (block(x) if self.checkpointing is None else checkpoint(block, x, **self.checkpointing))
        return x


def distribute(model, data, ep=1, width=1, chunks=1, **options):
    layout = parallel.Layout(model.stem.weight.device.type, ep, width=width, chunks=chunks)
    if data == "ddp":
        return layout.ddp(model)
    for block in model.blocks:
        layout.fully_shard(block, **options)
    return layout.fully_shard(model, **options)


def batch(seed, tokens=256, device="cpu"):
    return torch.randn(2, tokens, HIDDEN, generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(model, x, target, tokens):
    """`tokens` is the mean number of tokens on a rank."""
    return (model(x) - target).square().sum() / tokens


def train_step(model, optimizer, seed, alone=False):
    """One step on a global batch. Returns its loss."""
    x, target = batch(seed, device=next(model.parameters()).device)
    ranks = 1 if alone else dist.get_world_size()
    if not alone:
        x, target = (t.chunk(ranks)[dist.get_rank()] for t in (x, target))
    loss = loss_of(model, x, target, len(x))
    loss.backward()
    parallel.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    for module in model.modules():
        if isinstance(module, moe_mx.MoE):
            module.update_balance()
    loss = loss.detach() / ranks
    if not alone:
        dist.all_reduce(loss)
    return loss.item()
