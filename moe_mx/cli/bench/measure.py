"""One measurement of the op or of the layer: forward and backward, checked against bf16 and timed beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.cli.bench import breakdown, peers, shapes
from moe_mx.cli.bench.timing import Clock
from moe_mx.config import Config
from moe_mx.formats.weight import Weight
from moe_mx.functional.grouped import grouped_mm
from moe_mx.functional.mlp import MLP, expert_mlp
from moe_mx.nn.baseline import bf16_experts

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


def _stepper(forward: Callable[[], Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    def step() -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return step


def _worst_error(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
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


def _kernels(step: Callable[[], object], setup: Setup) -> dict[str, Any]:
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
    w = setup.random(shape.experts, shape.n, shape.k, scale=shape.k**-0.5).detach().mT.requires_grad_()
    ours = _stepper(lambda: grouped_mm(x, w, offs=offs, config=setup.config), (x, w), dy)
    error = _worst_error(ours(), _stepper(lambda: F.grouped_mm(x, w, offs=offs), (x, w), dy)(), OP_TOLERANCE)
    bf16_ms = setup.clock.ms(_stepper(lambda: F.grouped_mm(x, w, offs=aligned), (x, w), dy))
    ms = setup.clock.ms(ours)
    result = {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "error": error} | _kernels(ours, setup)
    return result | {"peers": peers.time_peers(setup.clock, x, w, dy, aligned) if setup.peers else {}}


def measure_layer(shape: shapes.LayerShape, setup: Setup, compiled: Callable[..., Tensor]) -> dict[str, Any]:
    """`compiled` is `bf16_experts` under `torch.compile`."""
    torch.manual_seed(0)
    tokens, hidden, intermediate, experts, top_k = shape
    index = shapes.choices(shape, setup.skew, setup.clock.device)
    x, dy = setup.random(tokens, hidden), setup.random(tokens, hidden).detach()
    weights = (0.5 + torch.rand(tokens, top_k, device=x.device)).div(top_k).bfloat16().requires_grad_()
    gate_up = setup.random(experts, 2 * intermediate, hidden, scale=hidden**-0.5)
    down = setup.random(experts, hidden, intermediate, scale=intermediate**-0.5)
    forwards = {
        "ours": lambda: expert_mlp(x, index, weights, MLP(Weight(gate_up), Weight(down), config=setup.config)),
        "eager": lambda: bf16_experts(x, index, weights, gate_up, down),
        "compiled": lambda: compiled(x, index, weights, gate_up, down),
    }
    steps = {name: _stepper(forward, (x, weights, gate_up, down), dy) for name, forward in forwards.items()}
    error = _worst_error(steps["ours"](), steps["compiled"](), LAYER_TOLERANCE)
    ms = {name: setup.clock.ms(steps[name]) for name in ("eager", "compiled", "ours")}
    saved = {name: saved_bytes(forwards[name], (gate_up, down)) for name in ("ours", "compiled")}
    return {
        "ms": ms["ours"],
        "bf16_ms": ms["compiled"],
        "bf16_eager_ms": ms["eager"],
        "speedup": ms["compiled"] / ms["ours"],
        "saved_bytes": saved["ours"],
        "bf16_saved_bytes": saved["compiled"],
        "error": error,
    } | _kernels(steps["ours"], setup)
