"""How a parameter is cut into tiles, where their state lives, and one step of them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes, spread_like
from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, ceil_div
from moe_mx.kernels.updates import Rates, Trained
from moe_mx.torch_internals import local_offsets

FIELDS = "moments", "steps", "seeds"
LEAST_SIDE = 16  # of the matrices in a stack. Smaller ones, such as a convolution's, would need more state than weights

State = dict[str, Tensor]


def _is_flattened(parameter: Tensor) -> bool:
    """Whether it is one matrix of all its dimensions after the first, and not a stack of matrices."""
    small = parameter.ndim > 2 and min(parameter.shape[-2:]) < LEAST_SIDE
    return small and not isinstance(local(parameter), TrainableCodes)


def takes_momentum(parameter: Tensor) -> bool:
    """Stacks of matrices, which is how experts are held, go without: they are most of a model, and learn as well."""
    return parameter.ndim <= 2 or _is_flattened(parameter)


@functools.cache
def _cut(shape: tuple[int, ...], flattened: bool) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    """Its matrices' count, rows and columns, and the shape of a tensor with an entry for each tile."""
    sizes = (shape[0], math.prod(shape[1:])) if flattened else shape or (1,)
    grid = *sizes[:-2], *(ceil_div(size, TILE) for size in sizes[-2:])
    return (math.prod(sizes[:-2]), (1, *sizes)[-2], sizes[-1]), grid


def cuts_tiles(parameter: Any) -> bool:
    """Whether some tile lies on several ranks. Then each of them gathers the gradient, and keeps all the state."""
    ranks = [1] * parameter.ndim
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if hasattr(placement, "dim"):
            ranks[placement.dim] *= parameter.device_mesh.size(axis)
    if _is_flattened(parameter):
        return math.prod(ranks[1:]) > 1 or (ranks[0] > 1 and parameter.shape[0] % (TILE * ranks[0]) > 0)
    return any(
        count > 1 and size % (TILE * count) for size, count in zip(parameter.shape[-2:], ranks[-2:], strict=True)
    )


def _box(x: Any) -> tuple[slice, ...]:
    """Where this rank's part of a DTensor lies."""
    return tuple(slice(start, start + size) for start, size in zip(local_offsets(x), local(x).shape, strict=True))


def fill(target: Tensor, source: Tensor) -> None:
    """Copies a field of the state. A source that is not sharded holds every rank's part."""
    if hasattr(source, "device_mesh") and getattr(target, "placements", None) != source.placements:  # type: ignore[attr-defined]
        source = source.full_tensor()  # type: ignore[attr-defined]
    whole = hasattr(target, "device_mesh") and not hasattr(source, "device_mesh")
    local(target).copy_(source[_box(target)] if whole else local(source))


def new_velocity(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, memory_format=torch.contiguous_format)


def new_state(parameter: Tensor, number: int, momentum: bool) -> State:
    """A tile's seed follows from its parameter's number and its place there, on whichever rank it lies."""
    flattened, whole = _is_flattened(parameter), cuts_tiles(parameter)
    grid, own = (_cut(x.shape, flattened)[1] for x in (parameter, parameter if whole else local(parameter)))
    state = {}
    for field, dtype, each in zip(FIELDS, (torch.float32, torch.int32, torch.int32), (2 * TILE, 1, 1), strict=True):
        zeros = torch.zeros(*own[:-1], own[-1] * each, dtype=dtype, device=local(parameter).device)
        state[field] = zeros if whole else spread_like(parameter, zeros, (*grid[:-1], grid[-1] * each))
    places = torch.arange(math.prod(grid), device=zeros.device).view(grid)
    fill(state["seeds"], (places + number * 0x9E3779B1) & 0x7FFFFFFF)
    return state | ({"velocity": new_velocity(parameter)} if momentum and takes_momentum(parameter) else {})


def _alone(x: Any) -> Tensor:
    """This rank's part of a DTensor in its place, among zeros."""
    whole: Tensor = local(x).new_zeros(x.shape)
    whole[_box(x)] = local(x)
    return whole


def step(parameter: Any, grad: Any, state: State, skipped: Tensor, rates: Rates) -> None:
    flattened = _is_flattened(parameter)
    if not hasattr(parameter, "device_mesh"):
        _step(parameter, grad, flattened, state, skipped, rates)
    elif cuts_tiles(parameter):
        # Given the whole gradient, a float's step does not depend on its neighbours.
        whole, moving = _alone(parameter), {"velocity": _alone(state["velocity"])} if "velocity" in state else {}
        _step(whole, grad.full_tensor(), flattened, state | moving, skipped, rates)
        local(parameter).copy_(whole[_box(parameter)])
        if moving:
            local(state["velocity"]).copy_(moving["velocity"][_box(parameter)])
    else:
        grad = grad if grad.placements == parameter.placements else grad.redistribute(placements=parameter.placements)
        own = {field: local(x) for field, x in state.items()}
        _step(local(parameter), local(grad), flattened, own, skipped, rates)
    increment_version(parameter)


def _step(w: Tensor, grad: Tensor, flattened: bool, state: State, skipped: Tensor, rates: Rates) -> None:
    (shape, grid), velocity = _cut(w.shape, flattened), state.get("velocity")
    if state["steps"].shape != grid or (velocity is not None and velocity.shape != w.shape):
        raise ValueError(f"a parameter has changed its shape to {list(w.shape)}: make the optimizer after that")
    if not math.prod(shape):
        return
    dense = w if w.is_contiguous() else w.contiguous()
    weights = dense.parts if isinstance(dense, TrainableCodes) else (dense, None, None)
    out = Trained._make((*weights, velocity, state["moments"], state["steps"], state["seeds"], skipped))
    ops.update_tiles(grad.contiguous(), shape, out, rates, "auto")
    increment_version(weights[0])  # so that autograd refuses a backward pass whose forward saw other weights
    if dense is not w:
        w.copy_(dense)
