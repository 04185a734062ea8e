"""Launches the optimizer's step."""

from torch import Tensor

from moe_mx.kernels.operands import TILE
from moe_mx.kernels.triton.runtime import launch, register
from moe_mx.kernels.updates import Rates, Trained


@register("update_tiles")
def update_tiles(grad: Tensor, shape: tuple[int, int, int], out: Trained, rates: Rates) -> None:
    (_, rows, cols), numbers = shape, rates.for_kernels().values()
    whole = not (rows % TILE or cols % TILE)
    launch("update.update_tiles", out.steps.numel(), grad.device, grad, *out, rows, cols, *numbers, whole, num_warps=16)
