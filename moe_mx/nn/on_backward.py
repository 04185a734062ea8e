"""What balancing does in the backward pass, which runs once even where checkpointing repeats the forward pass.

The factor on the auxiliary losses reaches a layer through a tensor that is written after its forward pass, so it works
under any checkpointing and in CUDA graphs. That tensor holds float32 bits as int32, which no wrapper casts.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_mx.library import define
from moe_mx.nn.router_losses import count_slots
from moe_mx.torch_internals import after_backward


@dataclass
class _Write:
    """A backward pass's latest write to a factor."""

    key: int
    overwrote: bool  # another value, which no forward pass's losses had taken
    taken: bool  # or not to be, as the pass skipped its layer

    def forget(self) -> None:
        _writes.pop(self.key, None)


# By the factor's address. In a compiled graph the write may go to a copy, so there the key is minus its layer's number,
# and stands for any address. An entry lives only as long as its pass holds the callback, so a failed pass leaves none.
_writes: weakref.WeakValueDictionary[int, _Write] = weakref.WeakValueDictionary()


def _write_factor(factor: Tensor, value: Tensor, compiled_key: int | None, skipped: bool) -> None:
    key, bits = compiled_key or factor.data_ptr(), value.float().view(torch.int32)
    last = _writes.get(key)
    overwrote = last is not None and not last.taken and (last.overwrote or not torch.equal(factor, bits))
    factor.data.copy_(bits)  # a compiled forward pass has saved `factor`, and would refuse a new version of it
    _writes[key] = write = _Write(key, overwrote, skipped)
    after_backward(write.forget)


# These two take `after`, a gradient that they do not read, so that no compiler moves them into the forward pass.
def _add_load(load: Tensor, index: Tensor, after: Tensor) -> None:
    load += count_slots(index.flatten(), len(load))


def _read_factor(factor: Tensor, after: Tensor, is_set: bool) -> Tensor:
    own = _writes.get(factor.data_ptr())
    writes = [own] if own else [write for write in _writes.values() if write.key < 0]
    if not (is_set or writes):
        raise RuntimeError(
            "backward has reached the router losses of a moe_mx.MoE, but they were not added to the loss, so their "
            "gradients cannot follow its scaling. Write loss = moe_mx.add_router_losses(loss, model) before you scale "
            "it. Where there is no loss, as in a pipeline stage, call moe_mx.set_router_loss_factor(model, factor)."
        )
    for write in writes:
        if write.overwrote:
            raise RuntimeError(
                "this loss holds results of add_router_losses with different weights, and backward cannot tell which "
                "forward pass of a moe_mx.MoE each belongs to. Call it after each forward pass and before the next, "
                "or once, on the weighted sum."
            )
        write.taken = True
    return factor.view(torch.float32).clone()


add_load_op = define("_add_load", _add_load, lambda load, index, after: None, mutates=("load",))
read_factor_op = define("_read_factor", _read_factor, lambda factor, *_: factor.new_empty((), dtype=torch.float32))
write_factor_op = define("_write_factor", _write_factor, lambda *_: None, mutates=("factor",))


def count_when_run(node: torch.autograd.graph.Node, load: Tensor, index: Tensor) -> None:
    """The first backward pass that runs `node` adds the slots of `index` to `load`."""
    uncounted = [index]

    def count(grads: tuple[Tensor, ...]) -> None:
        if uncounted:
            _add_load(load, uncounted.pop(), grads[0])

    node.register_prehook(count)


class CountLoad(torch.autograd.Function):
    """Passes x through. The first gradient that arrives adds the slots of `index` to `load`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, load: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.load = load
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.load is not None:
            add_load_op(ctx.load, ctx.saved_tensors[0], grad)
        if not torch.compiler.is_compiling():
            ctx.load = None
        return grad, None, None


class CarryLoss(torch.autograd.Function):
    """Passes x through. When its gradient arrives, `loss` gets the gradient `factor`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, factor: Tensor, is_set: bool) -> Tensor:
        ctx.factor, ctx.is_set = factor, is_set
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return grad, read_factor_op(ctx.factor, grad, ctx.is_set), None, None


class ShareFactor(torch.autograd.Function):
    """Passes a model's loss through. Its gradient, which is the first of the pass, becomes each layer's factor."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, layers: list[tuple[int | None, bool]], *factors: Tensor) -> Tensor:
        ctx.layers, ctx.factors = layers, factors
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for (key, skipped), factor in zip(ctx.layers, ctx.factors, strict=True):
            write_factor_op(factor, grad.reshape(()).to(factor.device), key, skipped)
        return grad, None, *(None for _ in ctx.factors)
