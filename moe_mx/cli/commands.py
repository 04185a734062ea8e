"""Chooses and runs one of the commands."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from moe_mx.errors import UsageError
from moe_mx.kernels.registry import KernelUnavailable

# Each module has `add_arguments(parser)` and `run(args) -> int`, and is imported only when its command is used.
COMMANDS = {
    "train": ("moe_mx.recipes.scratch.train", "train a MoE language model"),
    "finetune": ("moe_mx.recipes.hf.finetune", "fine-tune a Hugging Face MoE"),
    "export": ("moe_mx.cli.export", "write a Hugging Face MoE and any adapter as a checkpoint to serve"),
    "compare": ("moe_mx.recipes.run.compare", "compare the loss, speed and memory of two runs"),
    "fidelity": ("moe_mx.recipes.paired.fidelity", "measure what MXFP8 does to the loss, on your own preset and data"),
    "doctor": ("moe_mx.cli.doctor", "show the environment and the kernels chosen, and check them"),
    "bench": ("moe_mx.cli.bench.command", "time the op and the layer beside bf16"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="moe-mx", description="Train Mixture-of-Experts layers in MXFP8.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            importlib.import_module(module).add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return importlib.import_module(COMMANDS[args.command][0]).run(args)
    except (UsageError, KernelUnavailable) as error:
        print(f"moe-mx {args.command}: error: {error}", file=sys.stderr)
        return 2
