"""Trains a preset with several seeds in bf16 and in MXFP8, and compares their held-out losses.

    python scripts/compare_precisions.py --out runs/seeds --plot curves.png

The runs share one GPU and all start at once, so their speeds mean nothing. Other arguments go to `moe-mx train`.
The exit status is 1 if MXFP8's mean loss is not within --tolerance of bf16's.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from moe_mx.recipes.folder import METRICS, read_metrics, read_run
from moe_mx.recipes.plot import plot_losses

PRECISIONS = ("bf16", "mxfp8")


def train_all(out: Path, seeds: list[int], options: list[str]) -> dict[str, list[Path]]:
    folders = {precision: [out / f"{precision}-seed{seed}" for seed in seeds] for precision in PRECISIONS}
    out.mkdir(parents=True, exist_ok=True)
    jobs = {}
    for precision in PRECISIONS:
        for seed, folder in zip(seeds, folders[precision], strict=True):
            command = [sys.executable, "-m", "moe_mx", "train", *options]
            command += ["--precision", precision, "--seed", str(seed), "--out", str(folder)]
            with folder.with_suffix(".log").open("w") as log:
                jobs[folder.with_suffix(".log")] = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    if failed := [log for log, job in jobs.items() if job.wait()]:
        sys.exit(f"{len(failed)} runs failed. {failed[0]}:\n{failed[0].read_text()}")
    return folders


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--preset", default="small")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--plot", type=Path, help="default: curves.png in --out")
    parser.add_argument("--tolerance", type=float, default=0.02)
    args, options = parser.parse_known_args()
    folders = train_all(args.out, args.seeds, ["--preset", args.preset, *options])
    runs = {precision: [read_metrics(folder / METRICS) for folder in folders[precision]] for precision in PRECISIONS}
    plot_losses(runs, args.plot or args.out / "curves.png")

    print("| experts |", *(f"seed {seed} |" for seed in args.seeds), "mean |")
    print("|---" * (len(args.seeds) + 2) + "|")
    means = {}
    for precision in PRECISIONS:
        losses = [rows[-1]["held_out_loss"] for rows in runs[precision]]
        means[precision] = statistics.fmean(losses)
        print(f"| {precision} |", *(f"{loss:.4f} |" for loss in (*losses, means[precision])))
    gap, about = means["mxfp8"] / means["bf16"] - 1, read_run(folders["mxfp8"][0]) or {}
    print(f"\nMXFP8 against bf16: {gap:+.2%} after {runs['mxfp8'][0][-1]['tokens']:,} tokens on {about['device']}")
    print(f"kernels: {', '.join(about['kernels'])}")
    return int(abs(gap) > args.tolerance)


if __name__ == "__main__":
    sys.exit(main())
