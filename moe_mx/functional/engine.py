"""What the autograd Functions share in dealing with the engine and the compiler that run their backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_mx.formats.weight import Weight
from moe_mx.library import define
from moe_mx.torch_internals import compiled_node, fate_of, local_part, runs_every_node


def _following(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def wanted(ctx: Any) -> Sequence[bool]:
    """`needs_input_grad`, less what this pass leaves out, as `autograd.grad(loss, x)` does the weights."""
    if torch.compiler.is_compiling() or runs_every_node():
        return ctx.needs_input_grad
    nodes = iter(_following(ctx))
    return [needed and fate_of(next(nodes)) != "skips" for needed in ctx.needs_input_grad]


def left_out(w: Weight) -> bool:
    """Whether a compiled backward, which computes every gradient, must keep this one from its `main_grad`."""
    if w.main_grad is None or w.master is None or (node := compiled_node()) is None:
        return False
    if w.master.is_cuda and torch.cuda.is_current_stream_capturing():
        return False  # a CUDA graph would repeat this pass's choice in every later one
    leaves = (leaf for leaf in _following(node) if hasattr(leaf, "variable"))
    own = (leaf for leaf in leaves if local_part(leaf.variable).data_ptr() == w.master.data_ptr())
    return set(map(fate_of, own)) == {"skips"}


def _offset_flag(x: Tensor) -> Tensor:
    return x.new_empty(1 if x.storage_offset() else 0)


# Dynamo cannot read a storage offset, but it can read the size of this operator's result.
offset_flag_op = define("_offset_flag", _offset_flag, _offset_flag)


def accumulator(main_grad: Tensor | None) -> Tensor | None:
    """What an operator may add to in place of `main_grad`.

    Inductor copies an input that shares its storage before an operator mutates it, and in torch 2.11 it copies the
    wrong elements of one that starts at an offset.
    """
    if main_grad is not None and torch.compiler.is_compiling() and offset_flag_op(main_grad).numel():
        return torch.zeros_like(main_grad)
    return main_grad


def after_accumulating(ctx: Any, position: int, master: Tensor, main_grad: Tensor, total: Any) -> Tensor | None:
    """What autograd gets for the master at this position of the inputs. Its gradient is in `total`, the accumulator."""
    if total is not main_grad:
        main_grad.add_(total)
    if torch.compiler.is_compiling() or runs_every_node():
        return None
    node = _following(ctx)[sum(ctx.needs_input_grad[:position])]
    while len(following := _following(node)) == 1:  # through views and casts
        node = following[0]
    # Pipeline schedules ask for the gradient by `autograd.grad`, and refuse None.
    return torch.zeros_like(master) if fate_of(node) == "returns" else None


def empty_gradients(w: Weight, of_master: bool, of_bias: bool) -> list[Tensor | None]:
    """For a fake operator."""
    dbias = w.data.new_empty(w.shape[:2], dtype=torch.float32) if of_bias else None
    return [w.empty_gradient() if of_master and w.main_grad is None else None, dbias]


def flops_a_row(w: Weight) -> int:
    return 2 * w.shape[1] * w.shape[2]
