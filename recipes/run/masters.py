"""Mixed precision in one process. Under torchrun, FSDP2 does this job."""

import functools

import torch
from torch import Tensor, nn

from moe_mx.torch_internals import copy_each


class MasterWeights:
    """Float32 copies of a model's trainable parameters, which sum their gradients and take the optimizer's steps.

    The model computes in `dtype`, or as it is. Unlike autocast, this casts the weights once a step, however many
    micro-batches the step has.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        self.parameters: dict[str, Tensor] = {}
        self._working: list[Tensor] = []
        self._masters: list[Tensor] = []
        for name, parameter in model.named_parameters():
            original = parameter.detach()
            parameter.data = original.to(dtype or original.dtype)
            if parameter.requires_grad and parameter.dtype == torch.float32:
                self.parameters[name] = parameter
            elif parameter.requires_grad:
                self.parameters[name] = master = nn.Parameter(original.float())
                parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
                self._working.append(parameter)
                self._masters.append(master)

    @torch.no_grad()
    def publish(self) -> None:
        """Gives the model the current weights."""
        if self._working:
            copy_each(self._working, self._masters)


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """For an optimizer that needs no masters. Buffers, such as a router's balancing bias, keep their precision."""
    for parameter in module.parameters():
        parameter.data = parameter.detach().to(dtype)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None
