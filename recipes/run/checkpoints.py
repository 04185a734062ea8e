"""A run's checkpoints: the latest, and the earlier ones that it keeps."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from moe_mx.errors import UsageError
from moe_mx.parallel import checkpoint
from moe_mx.recipes.run.folder import CHECKPOINT, EARLIER
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.settings import Training

TRASH = ".checkpoint.partial"


def empty_trash(out: Path) -> None:
    """Removes what is left of a checkpoint if a run was killed while it removed one."""
    shutil.rmtree(out / TRASH, ignore_errors=True)


def latest(out: Path) -> Path | None:
    return next((path for path in (out / CHECKPOINT, *_earlier(out)) if checkpoint.exists(path)), None)


def save(out: Path, keep: int, ranks: Ranks, write: Callable[[Path], None]) -> None:
    """With `keep` at 1, the new checkpoint replaces the latest, and any earlier ones stay."""
    if keep > 1:
        ranks.first(lambda: _set_aside(out))
    write(out / CHECKPOINT)
    if keep > 1:
        ranks.first(lambda: _remove(_earlier(out)[keep - 1 :]))


def check_room(out: Path, training: Training, done: int, size: int, result: int) -> None:
    """A run that finds the disk full when it saves loses its steps. size: of a checkpoint. result: of all else."""
    every, keep = training.checkpoint_every, training.keep_checkpoints
    saves = -(-training.steps // every) - done // every if every and done < training.steps else 0
    replaced = [path for path in (out / CHECKPOINT, *_earlier(out)) if checkpoint.exists(path)][:keep] if saves else []
    count = len(replaced) + saves
    # An old checkpoint goes only once the new one is whole.
    peak = max(size * min(keep + 1, count), size * min(keep, count) + result)
    reused = (file for folder in (*replaced, *out.glob(".*.partial")) for file in folder.rglob("*.safetensors"))
    if (free := shutil.disk_usage(out).free) < (need := peak - sum(file.stat().st_size for file in reused)):
        less = f", or keep fewer checkpoints, of {size / 1e9:.2f} GB each: --checkpoint-every 0 saves none"
        raise UsageError(
            f"the run will write {need / 1e9:.2f} GB, but the disk of {out} has {free / 1e9:.2f} GB free. "
            f"Make room{less * bool(saves)}"
        )


def _earlier(out: Path) -> list[Path]:
    """The newest first."""
    steps = (re.fullmatch(EARLIER + r"([1-9]\d*)", path.name) for path in out.iterdir())
    return [out / f"{EARLIER}{step}" for step in sorted((int(match[1]) for match in steps if match), reverse=True)]


def _set_aside(out: Path) -> None:
    if checkpoint.exists(out / CHECKPOINT):
        place = out / f"{EARLIER}{checkpoint.read_extra(out / CHECKPOINT)['step']}"
        _remove([place] if place.exists() else [])
        (out / CHECKPOINT).rename(place)


def _remove(paths: list[Path]) -> None:
    """Each leaves its name first, so that a kill leaves no half of a checkpoint to resume from."""
    for path in paths:
        empty_trash(path.parent)
        shutil.rmtree(path.rename(path.with_name(TRASH)))
