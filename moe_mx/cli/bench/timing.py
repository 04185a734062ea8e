"""Timing at sustained load. A GPU at its power limit runs a short burst up to a quarter faster than a training run."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch

Step = Callable[[], object]
Result = TypeVar("Result")

# After a change of load an H100's clock swings with about this period, and a part of one swing is up to 5% off.
SECONDS = 1.0


@contextlib.contextmanager
def short_collections() -> Iterator[None]:
    """Python collects only new objects meanwhile. A pass over all of torch's takes up to 0.3 s, on whichever side."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def captured(step: Callable[[], Result]) -> Callable[[], Result]:
    """The same step, replayed from a CUDA graph. Each replay overwrites the last one's results."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


@dataclass(frozen=True)
class Clock:
    """Runs work for `seconds`, and then, without a pause, times it for as long again.

    With `graphs`, `ms` times the replay of a CUDA graph, which leaves the host's speed out.
    """

    device: torch.device
    seconds: float
    graphs: bool = False

    def _mark(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        if self.device.type != "cuda":
            return 1e3 * (end - start)
        end.synchronize()
        return start.elapsed_time(end)

    @short_collections()
    def spans(self, untimed: Sequence[Step], timed: Sequence[Step]) -> list[float]:
        """The time of each timed step, as they follow the untimed ones."""
        for step in untimed:
            step()
        marks = [self._mark()]
        for step in timed:
            step()
            marks.append(self._mark())
        return [self._between(start, end) for start, end in pairwise(marks)]

    def trial_ms(self, steps: Sequence[Step]) -> float:
        """A slow early call, such as the one that builds a kernel, must not shorten the windows."""
        return min(sum(self.spans(steps, steps)) for _ in range(3))

    def each_ms(self, steps: Sequence[Step]) -> list[float]:
        """The mean time of each step, as they run in turn."""
        rounds = math.ceil(1e3 * self.seconds / self.trial_ms(steps))
        spans = self.spans([*steps] * rounds, [*steps] * rounds)
        return [sum(spans[i :: len(steps)]) / rounds for i in range(len(steps))]

    def ms(self, step: Step) -> float:
        return self.each_ms([captured(step) if self.graphs else step])[0]
