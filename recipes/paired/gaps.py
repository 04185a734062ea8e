"""The log of a paired comparison, and what follows from it."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from moe_mx.errors import UsageError
from moe_mx.recipes.data.text import open_text
from moe_mx.recipes.run.folder import Row

FORMAT, FILE = 1, "branches.jsonl"
BASELINE, SUBJECT, CONTROL = "bf16", "MXFP8", "control: MXFP4 weights"


def start(log: Path, about: Row) -> None:
    with log.open("x", encoding="utf-8") as file:
        file.write(json.dumps({"format": FORMAT, "torch": torch.__version__} | about) + "\n")


def append(log: Path, row: Row) -> None:
    """A row is one write, so that several processes can share the file."""
    with log.open("ab", buffering=0) as file:
        file.write(json.dumps(row).encode() + b"\n")


@dataclass(frozen=True)
class Results:
    """A gap is a loss over bf16's mean, less 1."""

    about: Row
    curves: dict[str, dict[int, dict[int, float]]]  # the training loss by branch, seed and step
    held_out: dict[str, list[float]]  # of the branches that have finished, in the order of their seeds

    def gaps(self, name: str) -> list[float]:
        return [loss / fmean(self.held_out[BASELINE]) - 1 for loss in self.held_out[name]]

    def training_gaps(self, name: str) -> list[dict[int, float]]:
        """For each seed, by step, as far as every bf16 branch has come."""
        baselines = self.curves[BASELINE].values()
        steps = sorted(set.intersection(*map(set, baselines)))
        mean = {step: fmean(curve[step] for curve in baselines) for step in steps}
        return [{n: curve[n] / mean[n] - 1 for n in steps if n in curve} for curve in self.curves[name].values()]

    @property
    def noise_floor(self) -> float:
        """The gap between the best and the worst bf16 branch."""
        return max(self.gaps(BASELINE)) - min(self.gaps(BASELINE))

    def table(self) -> str:
        settings, trunk = self.about["settings"], self.about["trunk"]
        tokens = settings["training.batch_size"] * settings["training.sequence_length"]
        lines = [
            f"{self.about['parameters']:,} parameters on {self.about['device']}: a trunk of {trunk * tokens:,} tokens, "
            f"and branches of {(settings['training.steps'] - trunk) * tokens:,}\n",
            "| experts | held-out loss of each branch | gap to bf16 |\n|---|---|---|",
        ]
        if settings.get("training.trainable_codes"):
            lines.insert(1, f"The {SUBJECT} branches train their codes with TileAdafactor, and the others use AdamW.\n")
        for name, losses in self.held_out.items():
            gap = "" if name == BASELINE else f"{fmean(self.gaps(name)):+.3%}"
            lines.append(f"| {name} | {', '.join(f'{loss:.5f}' for loss in losses)} | {gap} |")
        return "\n".join([*lines, f"\nnoise floor: {self.noise_floor:.3%}"])

    def verdict(self, tolerance: float) -> tuple[bool, str]:
        if not {SUBJECT, CONTROL} <= self.held_out.keys():
            return False, "No verdict: the comparison did not finish."
        if (control := fmean(self.gaps(CONTROL))) <= self.noise_floor:
            return False, f"No verdict: the control's gap, {control:+.3%}, shows no harm above the noise. Train longer."
        if self.noise_floor > tolerance:
            return False, f"No verdict: the noise floor is above the tolerance of {tolerance:.3%}. Train longer."
        within = abs(gap := fmean(self.gaps(SUBJECT))) <= tolerance
        return within, f"MXFP8's gap, {gap:+.3%}, is {'within' if within else 'outside'} {tolerance:.3%}."


def read(log: Path) -> Results:
    curves: dict[str, dict[int, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    held_out = defaultdict(list)
    try:
        with open_text(log) as file:
            about, *rows = (json.loads(line) for line in file if line.endswith("\n") and line.strip())
        if about["format"] != FORMAT:
            raise UsageError(f"{log} has format {about['format']!r}, but this release reads format {FORMAT}")
        for row in sorted(rows, key=_order):
            if "held_out_loss" in row:
                held_out[row["branch"]].append(float(row["held_out_loss"]))
            else:
                curves[row["branch"]][row["seed"]][row["step"]] = float(row["loss"])
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{log} is damaged, or was not written by moe-mx") from None
    if len(held_out.get(BASELINE, ())) < 2:
        raise UsageError(f"{log} has fewer than two finished bf16 branches, so it has no noise floor")
    return Results(about, dict(curves), dict(held_out))


def _order(row: Row) -> tuple[Any, ...]:
    return row["branch"] != BASELINE, row["branch"] == CONTROL, row["branch"], row["seed"]
