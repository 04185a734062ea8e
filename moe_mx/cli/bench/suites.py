"""What each suite measures, as a list of cases."""

import dataclasses
import multiprocessing
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.changing import SPREAD, measure_changing
from moe_mx.cli.bench.layer import compile_baseline, measure_layer
from moe_mx.cli.bench.measure import Setup, measure_linear, measure_op
from moe_mx.cli.bench.shapes import LayerShape
from moe_mx.kernels.activations import Activation

DEFAULT_SHAPES: dict[str, Collection[str]] = {
    "op": shapes.OPS,
    "layer": (*shapes.LARGE_LAYERS, "gpt-oss-real"),
    "sweep": shapes.SWEPT_LAYERS,
    "others": shapes.OTHER_POINTS,
    "changing": shapes.CHANGING_LOADS,
    "linear": shapes.LINEARS,
}
DEFAULT_MODES = {"layer": ("saved",), "sweep": ("graph",), "model": ("graph", "saved")}


@dataclass(frozen=True)
class Case:
    """One shape of a suite. A layer with `points` is measured at each (tokens, skew), against one compilation."""

    suite: str
    name: str
    shape: Any = None
    points: Sequence[tuple[int, float]] = ()
    modes: Collection[str] = ()


def _describe(shape: LayerShape) -> dict[str, Any]:
    fused = isinstance(shape.activation, str | Activation)
    return shape._asdict() | {"activation": str(shape.activation) if fused else "the model's own, unfused"}


def measure(case: Case, setup: Setup) -> Iterator[dict[str, Any]]:
    if case.suite == "host":
        for name, spread in (("one count", 0), ("new counts", SPREAD)):
            yield from ({"name": name} | row for row in measure_changing(shapes.HOST_BOUND, setup, spread))
    elif case.suite == "changing":
        for shape in (case.shape._replace(tokens=tokens) for tokens, _ in case.points):
            point = {"shape": _describe(shape), "tokens_an_expert": round(shape.load), "skew": setup.skew}
            yield from (point | row for row in measure_changing(shape, setup))
    elif not isinstance(case.shape, LayerShape):
        yield {"shape": case.shape._asdict()} | (measure_op if case.suite == "op" else measure_linear)(
            case.shape, setup
        )
    elif not case.points:
        compiled = compile_baseline(case.shape, setup, any_tokens=False)
        yield {"shape": _describe(case.shape)} | measure_layer(case.shape, setup, compiled, case.modes, False)
    else:
        compiled = compile_baseline(case.shape, setup, any_tokens=True)
        for tokens, skew in case.points:
            shape = case.shape._replace(tokens=tokens)
            # A peer tunes itself anew for each size, which takes minutes.
            here = dataclasses.replace(setup, skew=skew, kernels=None, peers=False)
            point = {"shape": _describe(shape), "tokens_an_expert": round(shape.load), "skew": skew}
            yield point | measure_layer(shape, here, compiled, case.modes, True)


def _compile(shape: LayerShape, setup: Setup, any_tokens: bool) -> None:
    compile_baseline(shape, setup, any_tokens, compile_threads=1)


def compile_in_parallel(cases: Sequence[Case], setup: Setup) -> Iterator[str]:
    """Fills Inductor's cache on disk, with a process for each baseline. Yields a line about each."""
    jobs = {(case.shape, bool(case.points)): case for case in cases if case.suite in ("layer", "sweep", "others")}
    workers, context = max(1, min(len(jobs), os.cpu_count() or 1)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        futures = [(case, pool.submit(_compile, shape, setup, varied)) for (shape, varied), case in jobs.items()]
        for case, future in futures:
            try:
                future.result()
            except torch.OutOfMemoryError:
                yield f"{case.suite} {case.name}: out of memory beside the others, so the timed run will compile it"
            else:
                yield f"{case.suite} {case.name}: compiled"
