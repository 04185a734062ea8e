"""The options that the recipes share."""

import argparse
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.run.settings import override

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
    "keep_checkpoints": (int, "how many of the latest checkpoints to keep"),
    "probe_every": (int, "steps between reports of each layer's quantization error; 0 for none"),
}


def add_paths(parser: argparse.ArgumentParser, option: str, summary: str, required: bool = False) -> None:
    parser.add_argument(option, type=Path, nargs="+", action="extend", required=required, metavar="PATH", help=summary)


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, "--eval-data", "files to evaluate on (default: a twentieth of --data)")
    for key, (kind, summary) in SHORTHANDS.items():
        parser.add_argument("--" + key.replace("_", "-"), type=kind, metavar="N", help=summary)
    parser.add_argument(
        "--trainable-codes", action="store_true", help="train the experts as FP8 codes, in two bytes a weight"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="TABLE.KEY=VALUE", help="any setting, such as mxfp8.scales=strict"
    )
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: under runs/); resumes it")
    parser.add_argument("--precision", choices=["mxfp8", "bf16"], default="mxfp8", help="of the expert GEMMs")
    parser.add_argument("--epochs", type=float, metavar="N", help="passes over the data, in place of --steps")
    add_settings(parser)
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save a checkpoint at this step and stop")
    parser.add_argument("--wandb", action="store_true", help="log to wandb too")


def check_shared_arguments(args: argparse.Namespace) -> None:
    if args.stop_after is not None and args.stop_after < 1:
        raise UsageError(f"--stop-after is {args.stop_after}, but must be 1 or more")
    if args.epochs is not None and not 0 < args.epochs <= 1e6:
        raise UsageError(f"--epochs is {args.epochs}, but must be above 0, and at most a million")
    if args.epochs is not None and args.steps is not None:
        raise UsageError("--epochs and --steps both set the run's length; give one of them")


def apply_options(tables: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    given = {key: getattr(args, key) for key in SHORTHANDS}
    given["trainable_codes"] = "true" if args.trainable_codes else None
    override(tables, args.set + [f"training.{key}={value}" for key, value in given.items() if value is not None])
    return tables
