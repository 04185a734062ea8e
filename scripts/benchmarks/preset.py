"""Times whole steps of a preset in MXFP8 and in bf16, on token shards of Python's standard library.

    python -m scripts.benchmarks.preset --preset fine-grained

Other arguments go to `moe-mx train`. The exit status is 1 unless both runs learn, and their losses agree.
"""

import argparse
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from moe_mx import cli
from moe_mx.recipes.data.text import standard_library
from moe_mx.recipes.paired.branches import free_memory
from moe_mx.recipes.run.folder import METRICS, Row, read_metrics
from moe_mx.recipes.run.settings import parse
from moe_mx.recipes.scratch.preset import Preset, read_preset

WARM_UP = 2  # steps that build kernels and fill the allocator's cache


def write_shard(path: Path, vocabulary: int) -> None:
    """The commonest words and signs are the tokens, and 0 stands for the rest."""
    words = re.findall(rb"\s?\w+|\s+|.", b"".join(file.read_bytes() for file in standard_library()))
    ids = {word: number for number, (word, _) in enumerate(Counter(words).most_common(vocabulary - 1), 1)}
    np.save(path, np.array([ids.get(word, 0) for word in words], np.uint32))


def train(out: Path, options: list[str]) -> list[Row]:
    quiet = ["--checkpoint-every", "0", "--set", "training.eval_every=0"]
    if status := cli.main(["train", *options, *quiet, "--out", str(out)]):
        sys.exit(status)
    free_memory()
    return read_metrics(out / METRICS)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--preset", default="fine-grained")
    parser.add_argument("--steps", type=int, default=8)
    args, options = parser.parse_known_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps is {args.steps}, but the first {WARM_UP} are not timed")
    with tempfile.TemporaryDirectory() as scratch:
        shard = Path(scratch, "tokens.npy")
        write_shard(shard, parse(Preset, read_preset(args.preset)).model.vocab_size)
        options += ["--preset", args.preset, "--steps", str(args.steps), "--data", str(shard)]
        runs = {name: train(Path(scratch, name), [*options, "--precision", name]) for name in ("mxfp8", "bf16")}

    print("\n| experts | tokens a second | step, ms | MFU | peak GiB | first and last loss | busiest expert |")
    print("|---" * 7 + "|")
    speeds = {}
    for name, rows in runs.items():
        speeds[name] = speed = statistics.median(row["tokens_per_second"] for row in rows[WARM_UP:])
        mfu = f"{statistics.median(row['mfu'] for row in rows[WARM_UP:]):.1%}" if "mfu" in rows[0] else "unknown"
        first, last = rows[0], rows[-1]
        print(
            f"| {name} | {speed:,.0f} | {1000 * first['tokens'] / speed:.0f} | {mfu} | "
            f"{last['peak_memory_bytes'] / 2**30:.1f} | {first['loss']:.4f}, {last['loss']:.4f} | "
            f"{last['max_expert_load']:.1f}x |"
        )
    print(f"\nMXFP8 steps {speeds['mxfp8'] / speeds['bf16']:.2f}x as fast as bf16")
    learn = all(rows[-1]["loss"] < rows[0]["loss"] for rows in runs.values())
    return int(not (learn and abs(runs["mxfp8"][-1]["loss"] / runs["bf16"][-1]["loss"] - 1) < 0.02))


if __name__ == "__main__":
    sys.exit(main())
