"""Writing files so that a kill at any moment leaves the old one or the new one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[Path]:
    """Yields a draft to write and close, which then takes the place of `path`.

    A sole writer's draft always has the same name, so those of killed runs do not pile up.
    """
    draft = path.with_name(f".{path.name if sole_writer else uuid.uuid4().hex}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
