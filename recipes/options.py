"""The options that `train` and `finetune` share."""

import argparse
from pathlib import Path
from typing import Any

from moe_mx.recipes.preset import override

# Options that are short for --set training.KEY=VALUE.
SHORTHANDS = {
    "steps": (int, "optimizer steps"),
    "seed": (int, "fixes the initial weights and the order of the data"),
    "learning_rate": (float, "the peak learning rate"),
    "sequence_length": (int, "tokens in a sequence"),
    "batch_size": (int, "sequences in a step, over all ranks"),
    "micro_batch_size": (int, "sequences that a rank runs at once; lower it to save memory"),
    "ep": (int, "under torchrun, the ranks that share out each layer's experts"),
    "checkpoint_every": (int, "steps between checkpoints; 0 for none"),
    "probe_every": (int, "steps between reports of each layer's quantization error; 0 for none"),
}


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: under runs/); resumes it")
    parser.add_argument("--precision", choices=["mxfp8", "bf16"], default="mxfp8", help="of the expert GEMMs")
    for key, (kind, summary) in SHORTHANDS.items():
        parser.add_argument("--" + key.replace("_", "-"), type=kind, metavar="N", help=summary)
    parser.add_argument(
        "--set", action="append", default=[], metavar="TABLE.KEY=VALUE", help="any setting, such as mxfp8.scales=strict"
    )
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save a checkpoint at this step and stop")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--wandb", action="store_true", help="log to wandb too")


def apply_options(tables: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(args, key) for key in SHORTHANDS}
    override(tables, args.set + [f"training.{key}={value}" for key, value in given.items() if value is not None])
    return tables
