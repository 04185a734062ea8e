"""Saves that a thread writes while training goes on. A process has one at a time."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from moe_mx.parallel.agreement import is_distributed


class BackgroundSave:
    """A save that is being written."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._future.done()

    def wait(self) -> None:
        """Returns once the checkpoint has taken effect, or raises the `CheckpointError` that stopped it."""
        global _pending
        error = self._future.exception()
        if _pending is self:
            _pending = None
        if error is not None:
            raise error


_pending: BackgroundSave | None = None
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the world's group


def finish() -> None:
    """Waits for the save in the background, and raises its error if no one has seen that yet."""
    if _pending is not None:
        _pending.wait()


def start(write: Callable[[dist.ProcessGroup | None], None]) -> BackgroundSave:
    """Every rank calls it. `write` gets a group of its own, so that its collectives cannot mix with training's."""
    global _pending
    group = None
    if is_distributed():
        if (world := dist.group.WORLD) not in _groups:
            _groups[world] = dist.new_group(backend="gloo")
        group = _groups[world]
    thread = ThreadPoolExecutor(1, "moe_mx checkpoint")
    _pending = BackgroundSave(thread.submit(write, group))
    thread.shutdown(wait=False)
    return _pending
