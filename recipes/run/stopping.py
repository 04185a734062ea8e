"""SIGTERM and Ctrl-C as requests to save and stop, which all ranks follow after the same step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch
import torch.distributed as dist

from moe_mx.recipes.run.ranks import Ranks


@contextlib.contextmanager
def stop_requests(ranks: Ranks) -> Iterator[Callable[[], int]]:
    """Yields a function for all ranks to call together. It returns the signal that any of them got, or 0."""
    received = 0

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal received
        # A scheduler and torchrun may each send SIGTERM, so only a second Ctrl-C means "at once".
        if number == received == signal.SIGINT:
            raise KeyboardInterrupt
        received = number
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping after this step, with a checkpoint.\n")  # print may be what was interrupted

    def requested() -> int:
        if ranks.control is None:
            return received
        number = torch.tensor(received)
        dist.all_reduce(number, dist.ReduceOp.MAX, ranks.control)
        return int(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may handle signals.
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield requested
