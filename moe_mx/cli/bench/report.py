"""Benchmark results as text, JSON and a chart."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from moe_mx.cli.bench.shapes import LARGE_OPS

FORMAT_VERSION = 1
TITLES = {
    "op": "grouped_mm, against bf16",
    "layer": "Expert layer, against compiled bf16",
    "sweep": "Expert layer by load, against the faster bf16",
}


def describe(result: dict[str, Any], ceilings: dict[str, float]) -> str:
    name = result["name"] + (f" x {result['tokens_an_expert']}" if result["suite"] == "sweep" else "")
    line = f"{name:<18}{result['ms']:8.2f} ms  bf16 {result['bf16_ms']:7.2f} ms  {result['speedup']:5.2f}x"
    if "saved_bytes" in result:
        line += f"  eager {result['bf16_eager_ms']:7.2f} ms"
        line += f"  saves {result['saved_bytes'] / 2**20:.0f} MiB, bf16 {result['bf16_saved_bytes'] / 2**20:.0f}"
    lines = [f"{line}  error {result['error']:.1%}"]
    for row in result.get("kernels", []):
        line = f"    {row['kernel']:<28}{row['ms']:7.3f} ms {row['rate']:8.2f} {row['unit']:<7}"
        if row["unit"] in ceilings:
            line += f" {row['rate'] / ceilings[row['unit']]:4.0%} of the ceiling"
        lines.append(line + (f", {row['rate_alone']:.2f} alone" if "rate_alone" in row else ""))
    for peer, ms in result.get("peers", {}).items():
        lines.append(f"    {peer}: {ms}" if isinstance(ms, str) else f"    {peer}: {ms:.2f} ms")
    return "\n".join(lines)


def summary(suite: str, results: list[dict[str, Any]]) -> str:
    large = [result for result in results if suite == "op" and result["name"] in LARGE_OPS]
    chosen, what = (large, "the large shapes") if len(large) == len(LARGE_OPS) else (results, "these shapes")
    text = f"geometric mean of {what}: {geometric_mean(result['speedup'] for result in chosen):.3f}x"
    if suite == "layer":
        text += f", {geometric_mean(r['bf16_saved_bytes'] / r['saved_bytes'] for r in chosen):.2f}x fewer bytes saved"
    return text


def write_json(path: Path, run: dict[str, Any]) -> None:
    path.write_text(json.dumps({"version": FORMAT_VERSION} | run, indent=1) + "\n")


def write_chart(path: Path, run: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    suites = {suite: rows for suite in TITLES if (rows := [r for r in run["results"] if r["suite"] == suite])}
    figure = Figure(figsize=(4.8 * len(suites), 4), layout="constrained")
    figure.suptitle(f"moe_mx speed-up, forward and backward, {run['device']}")
    for axes, (suite, rows) in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites.items(), strict=True):
        axes.set_title(TITLES[suite], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if suite == "sweep":
            for name in dict.fromkeys(row["name"] for row in rows):
                points = [(row["tokens_an_expert"], row["speedup"]) for row in rows if row["name"] == name]
                axes.semilogx(*zip(*points, strict=True), marker="o", label=name, base=2)
            axes.xaxis.set_major_formatter("{x:.0f}")
            axes.set(xlabel="tokens an expert", ylim=(0, None))
            axes.axhline(1, color="black", linewidth=0.8)
            axes.legend(frameon=False)
        else:
            bars = axes.barh([row["name"] for row in rows], [row["speedup"] for row in rows], height=0.6)
            axes.bar_label(bars, fmt="%.2fx", padding=3)
            axes.margins(x=0.12)
            axes.invert_yaxis()
            axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=110)
