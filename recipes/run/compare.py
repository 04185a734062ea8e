"""`moe-mx compare`: the loss, speed and memory of two runs, side by side."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.folder import Row
from moe_mx.recipes.run.plot import NO_MATPLOTLIB, check_plot_path, held_out_losses, plot_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_a", type=Path, metavar="RUN_A", help="the baseline's folder, or its metrics.jsonl")
    parser.add_argument("run_b", type=Path, metavar="RUN_B", help="the run to judge against it")
    parser.add_argument("--out", type=Path, default=Path("compare.png"), metavar="FILE", help="default: compare.png")


def run(args: argparse.Namespace) -> int:
    check_plot_path(args.out, "--out")
    (a, about_a), (b, about_b) = _read(args.run_a), _read(args.run_b)
    names = {}
    for letter, path, about, rows in (("A", args.run_a, about_a, a), ("B", args.run_b, about_b, b)):
        precision = f" ({about['precision']})" if "precision" in about else ""
        names[f"{letter}: {path}{precision}"] = [rows]
        device = f" on {about['device']}" if "device" in about else ""
        print(f"{letter}: {path}{precision}, {rows[-1]['step']} steps{device}")
    lines = [("", "A", "B", "B against A"), *_losses(a, b), *_costs(a, b)]
    width = max(len(line[0]) for line in lines)
    print("", *(f"{what:<{width}} {x:>12} {y:>12}  {gap}" for what, x, y, gap in lines), "", sep="\n")
    for key in folder.differences(about_a, about_b):
        if key not in ("precision", "model.files"):
            print(f"note: the runs also differ in {key}: {about_a[key]!r} and {about_b[key]!r}")
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        print(f"plot: {args.out}" if plot_losses(names, args.out) else NO_MATPLOTLIB)
    except OSError as error:
        raise UsageError(f"cannot write {args.out}: {error.strerror}") from None
    return 0


def _read(path: Path) -> tuple[list[Row], dict[str, Any]]:
    """A run's rows, and its settings if they lie beside them."""
    metrics = path / folder.METRICS if path.is_dir() else path
    if not metrics.exists():
        raise UsageError(f"{metrics} does not exist; name the --out folder of a run")
    if not (rows := folder.read_metrics(metrics)):
        raise UsageError(f"{metrics} holds no steps yet")
    about = folder.read_run(metrics.parent)
    return rows, about["settings"] | {"device": about.get("device")} if about else {}


def _gap(what: str, a: float, b: float) -> tuple[str, str, str, str]:
    return what, f"{a:.4f}", f"{b:.4f}", f"gap {b - a:+.4f}" + (f" ({b / a - 1:+.2%})" if a else "")


def _losses(a: Sequence[Row], b: Sequence[Row]) -> list[tuple[str, str, str, str]]:
    """Always at the same steps, so that a run which is further along gains nothing by it."""
    losses_a, losses_b = ({row["step"]: row["loss"] for row in rows} for rows in (a, b))
    if not (steps := sorted(losses_a.keys() & losses_b.keys())):
        raise UsageError("the runs have no step in common")
    tail = steps[-max(len(steps) // 10, 1) :]
    means = (statistics.fmean(losses[step] for step in tail) for losses in (losses_a, losses_b))
    lines = [_gap(f"loss, steps {tail[0]}-{tail[-1]}" if len(tail) > 1 else f"loss, step {tail[0]}", *means)]
    held_out_a, held_out_b = held_out_losses(a), held_out_losses(b)
    if step := max(held_out_a.keys() & held_out_b.keys(), default=0):
        lines.append(_gap(f"held-out loss, step {step}", held_out_a[step], held_out_b[step]))
    return lines


def _column(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if isinstance(row.get(key), int | float) and row[key] > 0]


def _costs(a: Sequence[Row], b: Sequence[Row]) -> list[tuple[str, str, str, str]]:
    lines = []
    # The first step builds the kernels.
    if all(speeds := [_column(rows[1:] or rows, "tokens_per_second") for rows in (a, b)]):
        x, y = map(statistics.median, speeds)
        lines.append(("speed, median tokens/s", f"{x:,.0f}", f"{y:,.0f}", f"{y / x:.2f}x"))
    if all(peaks := [_column(rows, "peak_memory_bytes") for rows in (a, b)]):
        x, y = map(max, peaks)
        lines.append(("peak memory, GiB", f"{x / 2**30:.2f}", f"{y / 2**30:.2f}", f"{y / x:.2f}x"))
    return lines
