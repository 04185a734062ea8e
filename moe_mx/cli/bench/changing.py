"""The layer and `grouped_mm` with a new token count in every call, as a real job has, beside eager bf16."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import grouped_mm
from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.layer import Problem
from moe_mx.cli.bench.measure import LAYER_TOLERANCE, OP_TOLERANCE, Setup, worst_error
from moe_mx.nn.baseline import bf16_experts

Step = Callable[[], tuple[Tensor, ...]]
Sides = Callable[[int], list[Step]]  # for a number of tokens, eager bf16's step and ours

SPREAD = 0.2  # counts lie within this share of their mean


def _first(rows: Tensor, count: int) -> Tensor:
    return rows[:count].detach().requires_grad_(rows.requires_grad)


def _step(forward: Callable[[], Tensor], inputs: Sequence[Tensor], dy: Tensor) -> Step:
    """By `backward`, as a job does it: `autograd.grad` costs the host more, and here the host counts."""

    def step() -> tuple[Tensor, ...]:
        (y := forward()).backward(dy)
        gradients: list[Any] = [leaf.grad for leaf in inputs]
        for leaf in inputs:
            leaf.grad = None
        return y.detach(), *gradients

    return step


def _layer(most: shapes.LayerShape, setup: Setup) -> Sides:
    problem = Problem(most, setup)

    def sides(count: int) -> list[Step]:
        x, index, weights, dy = (_first(t, count) for t in (problem.x, problem.index, problem.weights, problem.dy))
        forwards = (
            lambda: bf16_experts(x, index, weights, *problem.parameters, activation=problem.layer.activation),
            lambda: problem.layer(x, index, weights),
        )
        return [_step(forward, (x, weights, *problem.parameters), dy) for forward in forwards]

    return sides


def _op(most: shapes.LayerShape, setup: Setup) -> Sides:
    """The layer's first product."""
    shape = shapes.OpShape(most.tokens, most.hidden, 2 * most.intermediate, most.experts)
    all_x, all_dy = setup.random(shape.m, shape.k), setup.random(shape.m, shape.n).detach()
    w = setup.weight(shape.experts, shape.n, shape.k).detach().mT.requires_grad_()

    def sides(count: int) -> list[Step]:
        x, dy = _first(all_x, count), all_dy[:count]
        offs = shapes.group_ends(shape._replace(m=count), setup.skew).to(x.device)
        products: Any = F.grouped_mm, functools.partial(grouped_mm, config=setup.config)
        return [_step(functools.partial(product, x, w, offs=offs), (x, w), dy) for product in products]

    return sides


def _compare(sides: Sides, counts: range, setup: Setup, tolerance: float) -> dict[str, Any]:
    """Both sides get the same counts in the same order. A count recurs only once all have been used."""
    # The largest count builds the kernels and fills the allocator's cache.
    calls = math.ceil(1e3 * setup.clock.seconds / min(setup.clock.trial_ms([side]) for side in sides(counts[-1])))
    order = random.Random(0).sample(counts[:-1] or counts, min(2 * calls, len(counts[:-1] or counts)))
    pairs = [sides(count) for count in order]
    pairs = [pairs[call % len(pairs)] for call in range(2 * calls)]
    bf16_ms, ms = (sum(setup.clock.spans(side[:calls], side[calls:])) / calls for side in zip(*pairs, strict=True))
    error = max(worst_error(ours(), bf16(), tolerance) for bf16, ours in (pairs[calls], pairs[-1]))
    return {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "error": error, "calls": calls}


def measure_changing(shape: shapes.LayerShape, setup: Setup, spread: float = SPREAD) -> Iterator[dict[str, Any]]:
    """The op is timed too where each token has one expert, as the rows that reach a rank have."""
    torch.manual_seed(0)
    counts = range(shape.tokens - int(spread * shape.tokens), shape.tokens + int(spread * shape.tokens) + 1)
    most = shape._replace(tokens=counts[-1])
    yield {"what": "Experts"} | _compare(_layer(most, setup), counts, setup, LAYER_TOLERANCE)
    if shape.top_k == 1:
        yield {"what": "grouped_mm"} | _compare(_op(most, setup), counts, setup, OP_TOLERANCE)
