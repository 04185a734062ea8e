"""This rank's part of a sharded experts module, as plain tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_mx.formats.gathered import with_codes
from moe_mx.formats.weight import LowRank, Weight
from moe_mx.functional.mlp import MLP
from moe_mx.nn.reading import mlp_of
from moe_mx.parallel.exchange.schedule import Placement
from moe_mx.torch_internals import parameters_in


def _local(tensor: Tensor) -> Tensor:
    """A gate_up_proj that is split along its width is [E, 2, I, H]."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.flatten(1, 2) if local.ndim == 4 else local


class _Summed(torch.autograd.Function):
    """Turns the mean over the ranks, which is what experts get as their gradient, into the sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.ranks, None


def _local_factors(factors: LowRank, placement: Placement, is_up: bool) -> LowRank:
    """An adapter is whole on every rank, and data parallelism averages its gradient, which is 0 outside this part."""
    owner, part, count = placement.rank // placement.width, placement.rank % placement.width, placement.local_experts
    a, b = (_Summed.apply(t[owner * count : (owner + 1) * count], placement.ranks) for t in factors)
    if placement.width == 1:
        return LowRank(a, b)
    if is_up:
        return LowRank(a, b.unflatten(1, (2, placement.width, -1))[:, :, part].flatten(1, 2))
    return LowRank(a.chunk(placement.width, 2)[part], b)


def _local_weight(w: Weight, placement: Placement, is_up: bool) -> Weight:
    master, bias, main_grad, codes, scales = (
        None if t is None else _local(t) for t in (w.master, w.bias, w.main_grad, w.codes, w.scales)
    )
    if master is not None and main_grad is not None and not torch.compiler.is_compiling():
        # Left attached, the DTensor would turn the gradient that it does not get into zeros.
        master = master.detach().requires_grad_()
    factors = None if w.low_rank is None else _local_factors(w.low_rank, placement, is_up)
    return with_codes(Weight(master, bias, main_grad, codes, scales, w.format, low_rank=factors))


def local_mlp(module: nn.Module, placement: Placement) -> MLP | None:
    """None if the module's forward is not that of an `MLP`."""
    mlp = mlp_of(module)
    if mlp is None:
        return None
    up, down = _local_weight(mlp.up, placement, True), _local_weight(mlp.down, placement, False)
    return MLP(up, down, mlp.activation, mlp.config)


@contextlib.contextmanager
def only_local(module: nn.Module, experts: int) -> Iterator[None]:
    """Inside it, the module holds this rank's experts alone, so that a forward of its own can run."""
    parameters, count = parameters_in(module), vars(module).get("num_experts")
    whole = dict(module.named_parameters(recurse=False))
    parameters.update({name: _local(parameter) for name, parameter in whole.items()})
    vars(module).update({} if count is None else {"num_experts": experts})
    try:
        yield
    finally:
        parameters.update(whole)
        vars(module).update({} if count is None else {"num_experts": count})
