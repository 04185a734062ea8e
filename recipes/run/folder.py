"""A run's folder: what it holds, and whether a command may continue the run in it."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.recipes.data.text import open_text
from moe_mx.recipes.data.tokens import READING

FORMAT = 1
RUN, METRICS, PLOT, CHECKPOINT, CACHE = "run.json", "metrics.jsonl", "loss.png", "checkpoint", ".cache"
EARLIER = "checkpoint-step-"  # and the step
MODEL_CONFIG = "config.json"  # marks a Hugging Face model, which `finetune` saves here

# These may change when a run resumes. Any other setting makes it another run.
ADJUSTABLE = {
    "model.files",  # their hash may not
    "mxfp8.backend",
    "training.checkpoint_every",
    "training.compile",
    "training.ep",
    "training.eval_every",
    "training.keep_checkpoints",
    "training.micro_batch_size",
    "training.probe_every",
    "training.recompute",
    "training.steps",
}

Row = dict[str, Any]


@contextlib.contextmanager
def claim(out: Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out of it. The lock ends with the process, however that ends."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out is {out}, which is a file, but must be a folder")
    if not (out / RUN).exists():
        refuse_foreign(out, (METRICS, PLOT, CHECKPOINT, f"{EARLIER}*", MODEL_CONFIG))
    cache = out / CACHE
    cache.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(cache / "lock").acquire(timeout=2)
    except filelock.Timeout:
        raise UsageError(f"another run is writing to {out}; choose another --out") from None
    with lock:
        yield


def refuse_foreign(out: Path, patterns: Iterable[str], ours: Collection[str] = ()) -> None:
    for path in (path for pattern in patterns for path in out.glob(pattern) if path.name not in ours):
        raise UsageError(f"{path} belongs to no run of moe-mx, and is in the way; move it, or choose another --out")


def read_run(out: Path) -> dict[str, Any] | None:
    path = out / RUN
    if not path.exists():
        return None
    try:
        with open_text(path) as file:
            run = json.load(file)
        version, _ = run["format"], run["settings"].keys()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(f"{path} is damaged, or was not written by moe-mx") from None
    if version != FORMAT:
        raise UsageError(f"{path} has format {version!r}, but this release reads format {FORMAT}; upgrade moe-mx")
    return run


def write_run(out: Path, run: dict[str, Any]) -> None:
    with replacing(out / RUN, sole_writer=True) as draft:
        draft.write_bytes(json.dumps({"format": FORMAT} | run, indent=2).encode() + b"\n")


def update_run(out: Path, **facts: Any) -> None:
    write_run(out, (earlier_run(out) or read_run(out) or {}) | facts)


def differences(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    """The settings in which two runs differ. One that only a later release records is no difference."""
    return [key for key in a if key in b and a[key] != b[key]]


def steps_logged(out: Path) -> int:
    return max((row["step"] for row in read_metrics(out / METRICS)), default=0) if (out / METRICS).exists() else 0


def earlier_run(out: Path) -> dict[str, Any]:
    """What the folder's run recorded, or nothing if it never took a step."""
    run = read_run(out)
    if run is None or not ((out / CHECKPOINT).exists() or any(out.glob(f"{EARLIER}*")) or steps_logged(out)):
        return {}
    if "reading" not in run:  # The first release recorded none of these.
        settings, saved = run["settings"], (out / MODEL_CONFIG).exists()
        finished = steps_logged(out) == settings["training.steps"] and (saved or settings["command"] == "train")
        run |= {"reading": 1, "finished": settings["training.steps"] if finished else 0}
        if saved or (out / ".model.partial").exists():
            run["model_files"] = sorted(path.name for path in out.iterdir())
    if run["reading"] not in range(1, READING + 1):
        raise UsageError(f"{out / RUN} has reading {run['reading']!r}, which this release lacks; upgrade moe-mx")
    return run


def is_finished(out: Path, run: dict[str, Any], steps: int) -> bool:
    """Not if a part of the model is gone, nor if a longer run has begun, which may have replaced it."""
    parts = (out / name for name in run.get("model_files", ()) if name.endswith((".safetensors", ".json", ".jinja")))
    return run.get("finished") == steps == run["settings"]["training.steps"] and all(path.exists() for path in parts)


def check_continues(out: Path, before: dict[str, Any], settings: dict[str, Any]) -> None:
    if changed := [key for key in differences(before, settings) if key not in ADJUSTABLE]:
        changes = ", ".join(f"{key} was {before[key]!r} and is now {settings[key]!r}" for key in changed)
        raise UsageError(f"{out} holds another run: {changes}. Choose another --out, or delete the folder")


def read_metrics(path: Path) -> list[Row]:
    """Every row, but for a last one that a kill cut short."""
    rows = []
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                if not line.strip() or not line.endswith("\n"):
                    continue
                row = None
            if not (isinstance(row, dict) and type(row.get("step")) is int and type(row.get("loss")) in (int, float)):
                raise UsageError(f'{path}, line {number} must be a JSON object with numbers under "step" and "loss"')
            rows.append(row)
    return rows


def rewind_metrics(path: Path, step: int) -> None:
    """Drops the rows after `step`, which a resumed run is about to write again."""
    rows = read_metrics(path) if path.exists() else []
    with replacing(path, sole_writer=True) as draft, draft.open("wb") as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows if row["step"] <= step)
