"""What forward and backward cost the host, measured on sizes so small that the GPU is always waiting."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.measure import LAYER_TOLERANCE, OP_TOLERANCE, Setup, stepper, worst_error
from moe_mx.cli.bench.timing import short_collections
from moe_mx.functional.grouped import grouped_mm
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.nn.experts import Experts

Step = Callable[[], tuple[Tensor, ...]]
Sides = Callable[[int], list[Step]]  # for a number of tokens, our step and eager bf16's

LAYER = shapes.LayerShape(128, 256, 128, 4, 2)
ROUNDS = 5
MOST_STEPS = 200  # in a round, which keeps the token counts small


def _op(setup: Setup) -> Sides:
    w = setup.weight(2, LAYER.hidden, LAYER.hidden)

    def sides(tokens: int) -> list[Step]:
        x, dy = setup.random(tokens, LAYER.hidden), setup.random(tokens, LAYER.hidden).detach()
        offs = torch.tensor([2 * tokens // 5, tokens], device=x.device, dtype=torch.int32)
        return [
            stepper(lambda: grouped_mm(x, w.mT, offs=offs, config=setup.config), (x, w), dy),
            stepper(lambda: F.grouped_mm(x, w.mT, offs=offs), (x, w), dy),
        ]

    return sides


def _layer(setup: Setup) -> Sides:
    device, sizes = setup.clock.device, (LAYER.experts, LAYER.hidden, LAYER.intermediate)
    layers = [kind(*sizes, config=setup.config, device=device, dtype=torch.bfloat16) for kind in (Experts, Bf16Experts)]
    layers[1].load_state_dict(layers[0].state_dict())

    def sides(tokens: int) -> list[Step]:
        x, dy = setup.random(tokens, LAYER.hidden), setup.random(tokens, LAYER.hidden).detach()
        index = shapes.choices(LAYER._replace(tokens=tokens), 0, device)
        weights = torch.rand(index.shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        return [
            stepper(functools.partial(layer, x, index, weights), (x, weights, *layer.parameters()), dy)
            for layer in layers
        ]

    return sides


@short_collections()
def _ms(steps: Sequence[Step]) -> float:
    start = time.perf_counter()
    for step in steps:
        step()
    return 1e3 * (time.perf_counter() - start) / len(steps)


def _compare(sides: Sides, setup: Setup, tolerance: float, repeats: bool) -> dict[str, Any]:
    """The sides take turns, and each one's figure is the median of its rounds."""
    first = sides(LAYER.tokens)
    _ms(first * 2)
    steps = min(MOST_STEPS, math.ceil(1e3 * setup.clock.seconds / ROUNDS / _ms(first)))
    rounds = []
    for start in range(LAYER.tokens + 1, LAYER.tokens + 1 + ROUNDS * steps, steps):
        pairs = [first if repeats else sides(tokens) for tokens in range(start, start + steps)]
        rounds.append([_ms(side) for side in zip(*pairs, strict=True)])
    ms, bf16_ms = map(statistics.median, zip(*rounds, strict=True))
    error = worst_error(pairs[-1][0](), pairs[-1][1](), tolerance)
    return {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "error": error}


def measure_host(setup: Setup) -> Iterator[dict[str, Any]]:
    """With one token count, and with a new one in every call."""
    torch.manual_seed(0)
    for name, build, tolerance in (("grouped_mm", _op, OP_TOLERANCE), ("Experts", _layer, LAYER_TOLERANCE)):
        sides = build(setup)
        for repeats in (True, False):
            yield {"name": name + ("" if repeats else ", new counts")} | _compare(sides, setup, tolerance, repeats)
