"""Benchmark results as text, JSON and a chart."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from moe_mx.cli.bench.shapes import LARGE_LAYERS, LARGE_OPS

Row = dict[str, Any]

FORMAT_VERSION = 1
HOST_BOUND_MS = 0.9  # an op that takes bf16 less than this times the host, and not the kernels
TITLES = {
    "op": "grouped_mm, against bf16",
    "layer": "Expert layer, against compiled bf16",
    "sweep": "Expert layer by load, against the faster bf16",
    "others": "Other layers, loads and skews, against the faster bf16",
    "model": "The model's expert layer, against the faster bf16",
    "changing": "A new token count in every call, against eager bf16",
    "host": "Host time, against eager bf16",
    "linear": "linear, against bf16",
}
MODES = {"graph": "in a CUDA graph", "saved": 'with saved="mxfp8"'}


def _label(row: Row) -> str:
    if row["suite"] == "model":
        return f"{row['shape']['tokens']} tokens, {row['tokens_an_expert']} per expert"
    load = f" x {row['tokens_an_expert']}" if "tokens_an_expert" in row else ""
    return f"{row.get('what', '')} {row['name']}{load}{' skewed' if row.get('skew') else ''}".lstrip()


def _other(title: str, figures: Row | float | str) -> str:
    """A mode or a peer."""
    if not isinstance(figures, dict):
        return f"    {title}: {figures}" if isinstance(figures, str) else f"    {title}: {figures:.2f} ms"
    line = f"    {title:<22}{figures['ms']:8.2f} ms" + " " * 17 + f"  {figures['speedup']:5.2f}x"
    return line + (f"  saves {figures['saved_bytes'] / 2**20:.0f} MiB" if "saved_bytes" in figures else "")


def describe(row: Row, ceilings: dict[str, float]) -> str:
    label = _label(row).ljust(34 if "what" in row else 26)
    line = f"{label}{row['ms']:8.2f} ms  bf16 {row['bf16_ms']:7.2f} ms  {row['speedup']:5.2f}x"
    if "saved_bytes" in row:
        line += f"  eager {row['bf16_eager_ms']:7.2f} ms"
        line += f"  saves {row['saved_bytes'] / 2**20:.0f} MiB, bf16 {row['bf16_saved_bytes'] / 2**20:.0f}"
    lines = [f"{line}  error {row['error']:.1%}"]
    lines += [_other(title, row[mode]) for mode, title in MODES.items() if mode in row]
    lines += [_other(peer, figures) for peer, figures in row.get("peers", {}).items()]
    for call in row.get("kernels", []):
        line = f"    {call['kernel']:<28}{call['ms']:7.3f} ms {call['rate']:8.2f} {call['unit']:<7}"
        if call["unit"] in ceilings:
            line += f" {call['rate'] / ceilings[call['unit']]:4.0%} of the ceiling"
        lines.append(line + (f", {call['rate_alone']:.2f} alone" if "rate_alone" in call else ""))
    return "\n".join(lines)


def _worst_and_mean(rows: list[Row], plain: str = "as it is") -> Iterator[str]:
    for mode, title in ({"": plain} | MODES).items():
        if speedups := {_label(row): row.get(mode, row)["speedup"] for row in rows if not mode or mode in row}:
            worst, mean = min(speedups, key=speedups.__getitem__), geometric_mean(speedups.values())
            yield f"{title}: worst {speedups[worst]:.3f}x ({worst}), geometric mean {mean:.3f}x"


def _means(suite: str, rows: list[Row]) -> Iterator[str]:
    names = LARGE_OPS if suite == "op" else LARGE_LAYERS
    large = [row for row in rows if row["name"] in names]
    chosen, what = (large, "the five large shapes") if len(large) == len(names) else (rows, "these shapes")
    line = f"geometric mean of {what}: {geometric_mean(row['speedup'] for row in chosen):.3f}x"
    if suite == "layer":
        line += f", {geometric_mean(r['bf16_saved_bytes'] / r['saved_bytes'] for r in chosen):.2f}x fewer bytes saved"
    yield line
    if "saved" in chosen[0]:
        speedup = geometric_mean(row["saved"]["speedup"] for row in chosen)
        fewer = geometric_mean(row["saved_bytes"] / row["saved"]["saved_bytes"] for row in chosen)
        yield f"{MODES['saved']}: {speedup:.3f}x, and {fewer:.2f}x fewer bytes saved than without"


def summary(suite: str, rows: list[Row]) -> Iterator[str]:
    if suite == "model":
        yield ", ".join(f"{field} {value}" for field, value in rows[0]["shape"].items() if field != "tokens")
        yield "These figures are of one expert layer. A whole step gains less, as the rest of the model is unchanged."
    elif suite in ("sweep", "others") and len(rows) > 1:
        yield from _worst_and_mean(rows)
    elif suite == "changing":
        yield from _worst_and_mean([row for row in rows if row["what"] == "Experts"], "Experts")
        large = [row for row in rows if row["what"] == "grouped_mm" and row["bf16_ms"] >= HOST_BOUND_MS]
        yield from _worst_and_mean(large, f"grouped_mm, where bf16 takes {HOST_BOUND_MS} ms or more")
    elif suite in ("op", "layer") and len(rows) > 1:
        yield from _means(suite, rows)


def write_json(path: Path, run: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": FORMAT_VERSION} | run, indent=1) + "\n")


def draw_lines(axes: Any, rows: list[Row]) -> None:
    for name, skew in dict.fromkeys((row["name"], row.get("skew")) for row in rows):
        points = [
            (row["tokens_an_expert"], row["speedup"]) for row in rows if (row["name"], row.get("skew")) == (name, skew)
        ]
        axes.semilogx(*zip(*points, strict=True), marker="o", label=name + (", skewed" if skew else ""), base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="tokens per expert", ylim=(0, 1.1 * max(row["speedup"] for row in rows)))
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(frameon=False, loc="lower right")


def draw_bars(axes: Any, rows: list[Row]) -> None:
    bars = axes.barh([_label(row) for row in rows], [row["speedup"] for row in rows], height=0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)


def write_chart(path: Path, device: str, results: list[Row], titles: dict[str, str] = TITLES) -> None:
    """A panel for each suite in `titles` that has results."""
    from matplotlib.figure import Figure

    suites = {suite: rows for suite in titles if (rows := [row for row in results if row["suite"] == suite])}
    figure = Figure(figsize=(4.8 * len(suites), 4), layout="constrained")
    figure.suptitle(f"moe_mx speed-up over bf16, {device}")
    for axes, (suite, rows) in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites.items(), strict=True):
        axes.set_title(titles[suite], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        (draw_lines if suite in ("sweep", "others") else draw_bars)(axes, rows)
    figure.savefig(path, dpi=110)
