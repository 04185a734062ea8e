"""What the autograd Functions share in dealing with the engine and the compiler that run their backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_mx.formats.weight import Weight
from moe_mx.library import define

# The engine raises when it is asked about a leaf of `autograd.grad`, and that takes longer than a launch plan. So after
# such a pass, and until a plain `backward`, leaves enter the next calls as views.
_met_returned_leaf = False


def _fate(node: Any) -> str:
    """What the running pass does with a node: "runs", "skips", or for a leaf of `autograd.grad`, "returns"."""
    global _met_returned_leaf
    try:
        return "runs" if torch._C._will_engine_execute_node(node) else "skips"
    except RuntimeError:
        _met_returned_leaf = True
        return "returns"


def as_inputs(tensors: Sequence[Any]) -> Sequence[Any]:
    """The tensors, or views of them, as a Function should take them in eager mode."""
    if not _met_returned_leaf:
        return tensors
    return [x[...] if x is not None and x.requires_grad and x.is_leaf else x for x in tensors]


def _edge(ctx: Any, position: int) -> Any:
    """The node that takes an input's gradient."""
    return [node for node, _ in ctx.next_functions if node is not None][sum(ctx.needs_input_grad[:position])]


def wanted(ctx: Any) -> list[bool]:
    """`needs_input_grad`, less what this pass leaves out, as `autograd.grad(loss, x)` does the weights."""
    global _met_returned_leaf
    if torch.compiler.is_compiling():
        return list(ctx.needs_input_grad)
    if torch.autograd._is_checkpoint_valid():  # only if the pass runs every node
        _met_returned_leaf = False
        return list(ctx.needs_input_grad)
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _fate(next(nodes)) != "skips" for needed in ctx.needs_input_grad]


def left_out(w: Weight) -> bool:
    """Whether a compiled backward, which computes every gradient, must keep this one from its `main_grad`."""
    if w.main_grad is None or w.master is None:
        return False
    node: Any = torch._C._current_autograd_node()
    # A CUDA graph would repeat this pass's choice in every later one.
    if type(node).__name__ != "CompiledFunctionBackward" or (
        w.master.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return False
    leaves = (
        leaf for leaf, _ in node.next_functions if type(getattr(leaf, "variable", None)) in (Tensor, nn.Parameter)
    )
    return {_fate(leaf) for leaf in leaves if leaf.variable.data_ptr() == w.master.data_ptr()} == {"skips"}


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


def _is_returned(node: Any) -> bool:
    """Whether `autograd.grad` returns the gradient of the leaf behind a chain of views and casts."""
    while len(following := [each for each, _ in node.next_functions if each is not None]) == 1:
        node = following[0]
    return _fate(node) == "returns"


def weight_gradient(
    ctx: Any, position: int, result: Tensor, master: Tensor, main_grad: Tensor | None, accumulated: Tensor | None
) -> Tensor | None:
    """What autograd gets for the master at this position of the inputs, if it is wanted.

    `result` is the operator's, and `accumulated` the `accumulator` of `main_grad`.
    """
    if main_grad is None or accumulated is None:
        return result
    if accumulated is not main_grad:
        main_grad.add_(accumulated)
    elif not torch.compiler.is_compiling() and _is_returned(_edge(ctx, position)):
        return torch.zeros_like(master)  # pipeline schedules ask for it by `autograd.grad`, and refuse None
    return None


def empty_gradients(w: Weight, of_master: bool, of_bias: bool) -> list[Tensor | None]:
    """For a fake operator."""
    dbias = w.data.new_empty(w.shape[:2], dtype=torch.float32) if of_bias else None
    return [w.empty_gradient() if of_master and w.main_grad is None else None, dbias]


def flops_a_row(w: Weight) -> int:
    return 2 * w.shape[1] * w.shape[2]
