"""The measurement of the expert layer: one set of inputs, run by bf16 and by each of our modes."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from moe_mx import Config, Experts, torch_internals
from moe_mx.cli.bench import peers, shapes
from moe_mx.cli.bench.measure import LAYER_TOLERANCE, Setup, saved_bytes, stepper, time_kernels, worst_error
from moe_mx.cli.bench.timing import captured
from moe_mx.nn.baseline import bf16_experts

Baseline = Callable[..., Tensor]

# In a CUDA graph; with `Config(saved="mxfp8")`.
MODES = ("graph", "saved")
# Inductor tunes its kernels for the first size that it sees.
TUNED_LOAD = 256


class Problem:
    """Random inputs and weights for a layer."""

    def __init__(self, shape: shapes.LayerShape, setup: Setup) -> None:
        torch.manual_seed(0)
        tokens, hidden, intermediate, experts, top_k = shape[:5]
        self.index = shapes.choices(shape, setup.skew, setup.clock.device)
        self.x, self.dy = setup.random(tokens, hidden), setup.random(tokens, hidden).detach()
        self.weights = (0.5 + torch.rand(tokens, top_k, device=self.x.device)).div(top_k).bfloat16().requires_grad_()
        options: Any = {"activation": shape.activation, "bias": shape.bias, "config": setup.config}
        self.layer = Experts(experts, hidden, intermediate, **options, device=self.x.device, dtype=torch.bfloat16)
        self.parameters = tuple(self.layer.parameters())  # the two matrices, then their biases
        for parameter in self.parameters:
            torch.nn.init.normal_(parameter, std=parameter.shape[2] ** -0.5 if parameter.ndim == 3 else 0.1)

    def ours(self, config: Config) -> Tensor:
        self.layer.config = config
        return self.layer(self.x, self.index, self.weights)

    def bf16(self, baseline: Baseline) -> Tensor:
        return baseline(self.x, self.index, self.weights, *self.parameters, activation=self.layer.activation)

    def step(self, forward: Callable[..., Tensor], *arguments: Any) -> Callable[[], tuple[Tensor, ...]]:
        return stepper(functools.partial(forward, *arguments), (self.x, self.weights, *self.parameters), self.dy)

    def saved_bytes(self, forward: Callable[..., Tensor], *arguments: Any) -> int:
        return saved_bytes(functools.partial(forward, *arguments), self.parameters)


def compile_baseline(shape: shapes.LayerShape, setup: Setup, any_tokens: bool, **options: Any) -> Baseline:
    """`bf16_experts` compiled for this shape, or once for any number of tokens. Earlier baselines are dropped."""
    torch.compiler.reset()
    # A launch size that was chosen while other processes shared the GPU must not reach a timed run.
    options["autotune_local_cache"] = False
    compiled = torch.compile(bf16_experts, dynamic=False, fullgraph=True, options=options)
    problem = Problem(shape.at_load(TUNED_LOAD) if any_tokens else shape, setup)
    if any_tokens:
        for tensor in (problem.x, problem.index, problem.weights):
            torch_internals.mark_varying(tensor, 0)
    problem.step(problem.bf16, compiled)()
    return compiled


def measure_layer(
    shape: shapes.LayerShape, setup: Setup, compiled: Baseline, modes: Collection[str], against_faster: bool
) -> dict[str, Any]:
    """The speed-up is over compiled bf16, or over the faster of eager and compiled. Each mode adds its own figures."""
    problem, clock = Problem(shape, setup), setup.clock
    ours, bf16 = problem.step(problem.ours, setup.config), problem.step(problem.bf16, compiled)
    expected = bf16()
    eager_ms, compiled_ms = clock.ms(problem.step(problem.bf16, bf16_experts)), clock.ms(bf16)
    to_beat = min(eager_ms, compiled_ms) if against_faster else compiled_ms

    def figures(step: Callable[[], tuple[Tensor, ...]], bf16_ms: float = to_beat) -> dict[str, Any]:
        ms = clock.ms(step)
        # Checked after the timing, as a first call takes no plan.
        return {"ms": ms, "speedup": bf16_ms / ms, "error": worst_error(step(), expected, LAYER_TOLERANCE)}

    def of_peer(prepare: Callable[..., Callable[[], Tensor]]) -> dict[str, Any]:
        forward = prepare(problem.x, problem.index, problem.weights, *problem.parameters)
        return figures(problem.step(forward)) | {"saved_bytes": problem.saved_bytes(forward)}

    result: dict[str, Any] = figures(ours) | {
        "bf16_ms": compiled_ms,
        "bf16_eager_ms": eager_ms,
        "saved_bytes": problem.saved_bytes(problem.ours, setup.config),
        "bf16_saved_bytes": problem.saved_bytes(problem.bf16, compiled),
    }
    if "saved" in modes:
        config = dataclasses.replace(setup.config, saved="mxfp8")
        result["saved"] = figures(problem.step(problem.ours, config))
        result["saved"]["saved_bytes"] = problem.saved_bytes(problem.ours, config)
    if "graph" in modes:
        graph_ms = clock.ms(captured(bf16))
        result["graph"] = figures(captured(ours), graph_ms) | {"bf16_ms": graph_ms}
    if setup.peers and str(shape.activation) == "swiglu" and not shape.bias:
        result["peers"] = peers.attempt(peers.installed(peers.OF_LAYER, clock.device), of_peer)
    return result | time_kernels(ours, setup)
