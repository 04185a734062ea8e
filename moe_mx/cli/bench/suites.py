"""What each suite measures, as a list of cases."""

import dataclasses
import multiprocessing
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch._inductor.config

from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.host import measure_host
from moe_mx.cli.bench.layer import Problem, compile_baseline, measure_layer
from moe_mx.cli.bench.measure import Setup, measure_linear, measure_op
from moe_mx.cli.bench.shapes import LayerShape
from moe_mx.kernels.activations import Activation

DEFAULT_SHAPES: dict[str, Collection[str]] = {
    "op": shapes.OPS,
    "layer": (*shapes.LARGE_LAYERS, "gpt-oss-real"),
    "sweep": shapes.SWEPT_LAYERS,
    "others": shapes.OTHER_POINTS,
    "linear": shapes.LINEARS,
}
DEFAULT_MODES = {"layer": ("saved",), "sweep": ("graph", "reuse"), "model": ("graph", "reuse", "saved")}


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
        yield from measure_host(setup)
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
    torch._inductor.config.compile_threads = 1
    compile_baseline(shape, setup, any_tokens)
    for load in (shapes.SWEPT_LOADS[0], shapes.SWEPT_LOADS[-1]):  # our own kernels, which have a cache on disk too
        problem = Problem(shape.at_load(load), setup)
        problem.step(problem.ours, setup.config)()


def compile_in_parallel(cases: Sequence[Case], setup: Setup) -> Iterator[str]:
    """Fills the compilers' caches on disk, with a process for each baseline. Yields a line about each."""
    jobs = {(case.shape, bool(case.points)): case for case in cases if isinstance(case.shape, LayerShape)}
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
