"""What every measurement is made of, and those of `grouped_mm` and `linear`: checked against bf16, timed beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_mx import Config, grouped_mm, linear
from moe_mx.cli.bench import breakdown, peers, shapes
from moe_mx.cli.bench.timing import Clock

# On normal data, quantizing both factors costs a product about 4%. The layer chains three products.
OP_TOLERANCE = 0.06
LAYER_TOLERANCE = 0.11


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    clock: Clock
    config: Config
    skew: float = 0.0
    kernels: str | None = None  # "step" or "alone": how to time each kernel, if at all
    peers: bool = False

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self.clock.device, dtype=torch.bfloat16).mul_(scale).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        """[..., out, in], scaled so that a product keeps its input's variance."""
        return nn.Parameter(self.random(*shape, scale=shape[-1] ** -0.5).detach())


def stepper(forward: Callable[[], Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward as one call, which returns the output and the gradients of `inputs`."""

    def step() -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return step


def worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """Judges each result in up to 64 slices, so that a local fault is not averaged away."""
    errors = []
    for a, b in zip(actual, expected, strict=True):
        slices = min(64, 1 + a.numel() // 65536)
        for ours, theirs in zip(a.chunk(slices), b.chunk(slices), strict=True):
            errors.append((ours.float() - theirs).norm() / theirs.float().norm().clamp(min=1e-30))
    worst = torch.stack(errors).max().item()
    if not worst < tolerance:
        raise WrongResult(f"the results differ from bf16's by {worst:.1%}, more than the {tolerance:.0%} allowed")
    return worst


def time_kernels(step: Callable[[], object], setup: Setup) -> dict[str, Any]:
    if not setup.kernels:
        return {}
    return {"kernels": breakdown.time_calls(breakdown.record(step), setup.clock, setup.kernels == "alone")}


def saved_bytes(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> int:
    """What autograd keeps for backward, the input included and the parameters not."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(size for address, size in sizes.items() if all(address != p.data_ptr() for p in parameters))


def measure_op(shape: shapes.OpShape, setup: Setup) -> dict[str, Any]:
    torch.manual_seed(0)
    ends = shapes.group_ends(shape, setup.skew)
    offs, aligned = ends.to(setup.clock.device), shapes.aligned_ends(ends).to(setup.clock.device)
    x, dy = setup.random(shape.m, shape.k), setup.random(shape.m, shape.n).detach()
    # A leaf, since a view's autograd node would tie a captured backward to the default stream.
    w = setup.weight(shape.experts, shape.n, shape.k).detach().mT.requires_grad_()
    ours = stepper(lambda: grouped_mm(x, w, offs=offs, config=setup.config), (x, w), dy)
    error = worst_error(ours(), stepper(lambda: F.grouped_mm(x, w, offs=offs), (x, w), dy)(), OP_TOLERANCE)
    bf16_ms = setup.clock.ms(stepper(lambda: F.grouped_mm(x, w, offs=aligned), (x, w), dy))
    ms = setup.clock.ms(ours)
    result = {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "error": error} | time_kernels(ours, setup)
    others = peers.installed(peers.OF_OP, x.device) if setup.peers else {}
    return result | {"peers": peers.attempt(others, lambda prepare: setup.clock.ms(prepare(x, w, dy, aligned)))}


def measure_linear(shape: shapes.LinearShape, setup: Setup) -> dict[str, Any]:
    torch.manual_seed(0)
    x, dy = setup.random(shape.tokens, shape.inputs), setup.random(shape.tokens, shape.outputs).detach()
    w = setup.weight(shape.outputs, shape.inputs)
    ours = stepper(lambda: linear(x, w, config=setup.config), (x, w), dy)
    bf16 = stepper(lambda: F.linear(x, w), (x, w), dy)
    error = worst_error(ours(), bf16(), OP_TOLERANCE)
    bf16_ms, ms = setup.clock.ms(bf16), setup.clock.ms(ours)
    return {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "error": error} | time_kernels(ours, setup)
