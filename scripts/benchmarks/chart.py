"""Draws the README's chart from the JSON files of `trainer_step` and of `moe-mx bench layer sweep`."""

import argparse
import json
from pathlib import Path

from moe_mx.cli.bench.report import TITLES, write_chart

PANELS = {"trainer": "The trainer step, micro-batches x tokens", "layer": TITLES["layer"], "sweep": TITLES["sweep"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    runs = [json.loads(file.read_text(encoding="utf-8")) for file in args.files]
    if len(devices := {run["device"] for run in runs}) > 1:
        parser.error(f"the files are from {' and '.join(sorted(devices))}, but must be from one kind of card")
    rows = [row for run in runs for row in run["results"] if "suite" in row and row.get("side") != "bf16"]
    write_chart(args.out, devices.pop(), rows, PANELS)
