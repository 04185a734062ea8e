"""Saves that a thread writes while training goes on. A process has one at a time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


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


def finish() -> None:
    """Waits for the save in the background, and raises its error if no one has seen that yet."""
    if _pending is not None:
        _pending.wait()


def start(write: Callable[[], None]) -> BackgroundSave:
    global _pending
    thread = ThreadPoolExecutor(1, "moe_mx checkpoint")
    _pending = BackgroundSave(thread.submit(write))
    thread.shutdown(wait=False)
    return _pending
