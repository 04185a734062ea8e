"""What the autograd Functions need from the engine and the compiler that run their backward."""

import torch
from torch import Tensor

from moe_mx.library import define


def _offset_flag(x: Tensor) -> Tensor:
    return x.new_empty(1 if x.storage_offset() else 0)


# Dynamo cannot read a storage offset, but it can read the size of this operator's result.
offset_flag_op = define("_offset_flag", _offset_flag, _offset_flag)


def accumulator(main_grad: Tensor | None) -> Tensor | None:
    """What an operator may add to in place of `main_grad`. Hand both to `settle` afterwards.

    Inductor copies an input that shares its storage before an operator mutates it, and in torch 2.11 it copies the
    wrong elements of one that starts at an offset.
    """
    if main_grad is not None and torch.compiler.is_compiling() and offset_flag_op(main_grad).numel():
        return torch.zeros_like(main_grad)
    return main_grad


def settle(main_grad: Tensor | None, accumulated: Tensor | None) -> None:
    if main_grad is not None and accumulated is not None and accumulated is not main_grad:
        main_grad.add_(accumulated)
