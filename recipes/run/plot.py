"""Loss curves."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.recipes.run.folder import Row

FORMATS = (".png", ".svg", ".pdf")
POINTS = 200  # a longer curve is drawn as the means of this many stretches
NO_MATPLOTLIB = "no plot was drawn, since matplotlib is not installed: pip install matplotlib"


def check_plot_path(path: Path, option: str) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"{option} is {path}, but must end in {', '.join(FORMATS)}")


def held_out_losses(rows: Sequence[Row]) -> dict[int, float]:
    """By step, where 0 is the model before training."""
    losses = {0: rows[0]["initial_held_out_loss"]} if "initial_held_out_loss" in rows[0] else {}
    return losses | {row["step"]: row["held_out_loss"] for row in rows if "held_out_loss" in row}


def plot_losses(groups: Mapping[str, Sequence[Sequence[Row]]], path: Path) -> bool:
    """Draws the training and held-out loss of runs, with a colour for each group. False if matplotlib is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        return False
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    training, held_out = figure.subplots(1, 2)
    handles = []
    for number, runs in enumerate(groups.values()):
        for rows in runs:
            style = {"color": f"C{number}", "linestyle": "--" if number % 2 else "-", "linewidth": 1.2}
            stretches = np.array_split([(row["step"], row["loss"]) for row in rows], min(len(rows), POINTS))
            steps, losses = np.array([stretch.mean(0) for stretch in stretches]).T
            (line,) = training.plot(steps, losses, marker="." if len(rows) == 1 else "", **style)
            points = held_out_losses(rows)
            # The untrained model's loss would squash the rest of the curve.
            if len(points) > 4:
                points.pop(0, None)
            held_out.plot(list(points), list(points.values()), marker="o", markersize=3, **style)
        handles.append(line)
    for axes, title in ((training, "training loss"), (held_out, "held-out loss")):
        axes.set(title=title, xlabel="step", ylabel="nats a token")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    # Names are set afterwards so that they stay text: a legend drops "_run" and typesets "$run$".
    for text, name in zip(training.legend(handles, ["run"] * len(handles)).get_texts(), groups, strict=True):
        text.set(text=name, parse_math=False)
    save_figure(figure, path)
    return True


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path, sole_writer=True) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png", dpi=110)
