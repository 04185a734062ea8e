"""A checkpoint's folder, and how a save takes effect in it.

    index.json                           names the shards folder in use
    shards-<id>/<rank>-<n>.safetensors   the pieces
    shards-<id>/index.json               a spare copy
    .lock                                held by the save in progress

A save fills a new shards folder, which holds a draft of the index from the start. Renaming the draft into place is the
moment the save takes effect, so a shards folder without a draft is one that was completed.
"""

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

import filelock

from moe_mx.files import sync
from moe_mx.parallel.checkpoint.index import INDEX, SHARDS, CheckpointError, Index

DRAFT = "index.draft"


def _shards_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("shards-*") if re.fullmatch(SHARDS, path.name))


def completed_shards(folder: Path) -> list[Path]:
    return [path for path in _shards_in(folder) if not (path / DRAFT).exists() and any(path.glob("*.safetensors"))]


def _refuse_if_index_is_lost(folder: Path) -> None:
    if not (folder / INDEX).exists() and (found := completed_shards(folder)):
        shards = max(found, key=lambda path: path.stat().st_mtime)
        source = f"copy {shards / INDEX} there" if (shards / INDEX).exists() else "restore it from a backup"
        raise CheckpointError(
            f"{folder} has lost its {INDEX}, but the checkpoint's tensors are kept in {shards}. "
            f"To use them, {source}. To start afresh, move or delete {', '.join(path.name for path in found)}"
        )


def read_index(folder: Path) -> Index:
    _refuse_if_index_is_lost(folder)
    return Index(folder)


class Replacement:
    """One save, as rank 0 sees it. `close` must follow `begin`, whatever happens between them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards = folder / f"shards-{uuid.uuid4().hex}"
        self._cleanup = contextlib.ExitStack()

    def begin(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._cleanup.enter_context(filelock.FileLock(self.folder / ".lock").acquire(timeout=0))
        except filelock.Timeout:
            raise CheckpointError("another save is writing to this folder: give each job a folder of its own") from None
        _refuse_if_index_is_lost(self.folder)
        # Reading the old index first keeps this save from replacing a file that is not a checkpoint of ours.
        self._remove_shards(keep=Index(self.folder).shards if (self.folder / INDEX).exists() else None)
        self.shards.mkdir()
        self._cleanup.callback(self._discard_if_unfinished)
        (self.shards / DRAFT).touch()

    def commit(self, index: str, files: Iterable[str]) -> None:
        if unseen := [file for file in files if not (self.shards / file).exists()]:
            raise CheckpointError(f"rank 0 does not see {unseen[0]}: the folder must be shared by all ranks")
        for name in (INDEX, DRAFT):
            (self.shards / name).write_text(index, encoding="utf-8")
            sync(self.shards / name)
        sync(self.shards)
        sync(self.folder)
        (self.shards / DRAFT).replace(self.folder / INDEX)
        sync(self.folder)
        self._remove_shards(keep=self.shards.name)

    def close(self) -> None:
        self._cleanup.close()

    def _discard_if_unfinished(self) -> None:
        if (self.shards / DRAFT).exists():
            _remove(self.shards)

    def _remove_shards(self, keep: str | None) -> None:
        for path in _shards_in(self.folder):
            if path.name != keep:
                _remove(path)


def _remove(shards: Path) -> None:
    """The draft goes last, or a kill meanwhile would leave what looks like a completed save."""
    for path in shards.glob("*.safetensors"):
        with contextlib.suppress(OSError):
            path.unlink()
    shutil.rmtree(shards, ignore_errors=True)
