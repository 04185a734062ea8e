"""The gaps of a paired comparison, drawn."""

import importlib.util
from pathlib import Path

from moe_mx.recipes.paired.gaps import Results
from moe_mx.recipes.run.plot import save_figure


def plot_gaps(results: Results, path: Path) -> bool:
    """Draws each branch's gap to bf16, in training and on held-out data. False if matplotlib is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        return False
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    training, held_out = figure.subplots(1, 2, width_ratios=[3, 2])
    for number, name in enumerate(results.held_out):
        color = f"C{number - 1}" if number else "0.45"
        for curve in results.training_gaps(name):
            training.plot(list(curve), list(curve.values()), color=color, linewidth=1.2)
        gaps = results.gaps(name)
        held_out.plot(gaps, [number] * len(gaps), "o", color=color, alpha=0.8)
    baseline = results.gaps(next(iter(results.held_out)))
    held_out.axvspan(min(baseline), max(baseline), color="0.88", zorder=0)
    held_out.set_yticks(range(len(results.held_out)), list(results.held_out), parse_math=False)
    held_out.set(title="held-out loss at the end", xlabel="gap to bf16", ylim=(len(results.held_out) - 0.5, -0.5))
    held_out.locator_params(axis="x", nbins=4)
    training.set(title="training loss, on the same batches", xlabel="step", ylabel="gap to bf16")
    for axis in (training.yaxis, held_out.xaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=2))
        axis.grid(alpha=0.3)
    save_figure(figure, path)
    return True
