"""`moe-mx train`: a byte-level MoE language model, from random weights."""

import argparse
import dataclasses
from pathlib import Path

from torch import Tensor

from moe_mx.errors import UsageError
from moe_mx.nn.moe import MoE
from moe_mx.recipes.corpus import Bytes
from moe_mx.recipes.learner import Task, sequence_losses, split_batch
from moe_mx.recipes.loop import Recipe, run_recipe
from moe_mx.recipes.masters import MasterWeights
from moe_mx.recipes.model import Block, LanguageModel
from moe_mx.recipes.options import add_shared_arguments, apply_options
from moe_mx.recipes.preset import BUILT_IN, Preset, built_in, parse, read_preset
from moe_mx.recipes.ranks import Ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", default="tiny", help=f"{', '.join(built_in())} or a TOML file (default: tiny)")
    parser.add_argument("--show-preset", action="store_true", help="print a built-in preset, to copy and edit")
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="text or JSONL files, or folders of them (default: Python's standard library)",
    )
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.show_preset:
        if args.preset not in built_in():
            raise UsageError(f"--preset is {args.preset!r}, but --show-preset needs one of {', '.join(built_in())}")
        print((BUILT_IN / f"{args.preset}.toml").read_text(encoding="utf-8"), end="")
        return 0
    return run_recipe(args, make_recipe)


def make_recipe(args: argparse.Namespace, ranks: Ranks) -> Recipe:
    preset = parse(Preset, apply_options(read_preset(args.preset), args))
    ep, experts = preset.training.ep, preset.model.num_experts
    if experts % ep:
        raise UsageError(f"--ep is {ep}, but must divide the model's {experts} experts")
    return Recipe(
        Path(args.preset).stem,
        dataclasses.asdict(preset.model),
        preset.training,
        preset.mxfp8,
        Bytes(),
        lambda: build(preset, args.precision, ranks),
    )


def build(preset: Preset, precision: str, ranks: Ranks) -> Task:
    training = preset.training
    config = preset.mxfp8 if precision == "mxfp8" else None
    micro_batches, _ = split_batch(training, ranks.size)
    shard = ranks.sharder(training.ep)

    def prepare(block: Block) -> None:
        shard(block)
        if training.compile:
            block.compile()

    try:
        with ranks.device:
            model = LanguageModel(preset.model, Bytes.vocabulary, config, micro_batches, training.recompute, prepare)
    except ValueError as error:
        raise UsageError(f"the model cannot be built: {error}") from None
    shard(model)
    masters = MasterWeights(model, ranks.dtype) if ranks.control is None else None
    layers = [module for module in model.modules() if isinstance(module, MoE)]

    def losses(tokens: Tensor) -> Tensor:
        return sequence_losses(model(tokens[:, :-1]), tokens[:, 1:])

    return Task(model, masters, losses, lambda: [layer.update_balance() for layer in layers])
