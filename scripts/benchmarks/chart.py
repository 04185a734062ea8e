"""Draws the README's chart from the JSON files of `moe-mx bench layer sweep` and `bench_transformers.py --everyday`.

python -m scripts.benchmarks.chart results/bench.json results/steps.json --out docs/speed.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from moe_mx.cli.bench.report import TITLES, Row, draw_bars, draw_loads


def draw_steps(axes: Any, rows: list[Row]) -> None:
    for model in dict.fromkeys(row["model"] for row in rows):
        points = [(row["tokens"], row["speedup"]) for row in rows if row["model"] == model]
        axes.semilogx(*zip(*points, strict=True), marker="o", label=model, base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="tokens in a micro-batch", ylim=(0, 1.1 * max(row["speedup"] for row in rows)))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(frameon=False, loc="lower right")


PANELS = {
    "layer": (TITLES["layer"], draw_bars),
    "sweep": (TITLES["sweep"], draw_loads),
    "step": ("Whole steps in transformers, against grouped_mm", draw_steps),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    runs = [json.loads(file.read_text(encoding="utf-8")) for file in args.files]
    if len(devices := {run["device"] for run in runs}) > 1:
        parser.error(f"the files are from {' and '.join(sorted(devices))}, but must be from one kind of card")
    figure = Figure(figsize=(4.8 * len(PANELS), 4), layout="constrained")
    figure.suptitle(f"moe_mx speed-up over bf16, forward and backward, {devices.pop()}")
    for axes, (kind, (title, draw)) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        rows = [row for run in runs for row in run["results"] if kind in (row.get("suite"), row.get("what"))]
        if not rows:
            parser.error(f"no file has a {kind} result")
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, rows)
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
