"""`moe-mx train`: a MoE language model, from random weights."""

import argparse
import dataclasses
from pathlib import Path

from moe_mx.errors import UsageError
from moe_mx.integrations.quantizing import quantize_experts
from moe_mx.nn.moe import MoE
from moe_mx.recipes.data.tokens import Bytes
from moe_mx.recipes.run.learner import Task, split_batch
from moe_mx.recipes.run.masters import MasterWeights, cast_parameters
from moe_mx.recipes.run.options import add_paths, add_shared_arguments, apply_options
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.recipe import Recipe, run_recipe
from moe_mx.recipes.run.settings import defaults_of, parse
from moe_mx.recipes.scratch.model import Block, LanguageModel
from moe_mx.recipes.scratch.preset import BUILT_IN, Preset, Shape, built_in, read_preset
from moe_mx.recipes.scratch.sizing import check_fits, flops_per_token


def add_preset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", default="tiny", help=f"{', '.join(built_in())} or a TOML file (default: tiny)")
    add_paths(parser, "--data", "text, records or token shards, or folders of them (default: Python's own source)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_preset_arguments(parser)
    parser.add_argument("--show-preset", action="store_true", help="print a built-in preset, to copy and edit")
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.show_preset:
        if args.preset not in built_in():
            raise UsageError(f"--preset is {args.preset!r}, but --show-preset needs one of {', '.join(built_in())}")
        print((BUILT_IN / f"{args.preset}.toml").read_text(encoding="utf-8"), end="")
        return 0
    return run_recipe(args, make_recipe)


def load_preset(args: argparse.Namespace, ranks: Ranks) -> Preset:
    preset = parse(Preset, apply_options(read_preset(args.preset), args))
    ep, experts = preset.training.ep, preset.model.num_experts
    if experts % ep:
        raise UsageError(f"--ep is {ep}, but must divide the model's {experts} experts")
    try:
        check_fits(preset.model, preset.training, split_batch(preset.training, ranks.size)[1], ranks)
    except (ValueError, TypeError, RuntimeError) as error:  # torch's own are for sizes past 64 bits
        raise UsageError(f"the model cannot be built: {str(error).splitlines()[0]}") from None
    return preset


def make_recipe(args: argparse.Namespace, ranks: Ranks) -> Recipe:
    preset = load_preset(args, ranks)
    return Recipe(
        Path(args.preset).stem,
        dataclasses.asdict(preset.model),
        defaults_of(Shape),
        preset.training,
        preset.mxfp8,
        Bytes(preset.model.vocab_size),
        lambda out: build(preset, args.precision, ranks),
    )


def build(preset: Preset, precision: str, ranks: Ranks) -> Task:
    training = preset.training
    config = preset.mxfp8 if precision == "mxfp8" else None
    micro_batches, _ = split_batch(training, ranks.size)
    shard = ranks.sharder(ranks.layout(training.ep))

    def prepare(block: Block) -> None:
        if training.trainable_codes:
            cast_parameters(block, ranks.dtype)
            quantize_experts(block.moe, trainable=True)
        shard(block)
        if training.compile:
            block.compile()

    with ranks.device:
        model = LanguageModel(preset.model, config, micro_batches, training.recompute, prepare)
    for part in (model.embedding, model.norm, model.head) if training.trainable_codes else ():
        cast_parameters(part, ranks.dtype)
    shard(model)
    masters = MasterWeights(model, ranks.dtype) if ranks.control is None and not training.trainable_codes else None
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    return Task(
        model,
        masters,
        lambda batch: model(batch.inputs, batch.targets),
        lambda: [layer.update_balance() for layer in layers],
        flops_per_token=flops_per_token(preset.model, training.sequence_length),
        router_losses=lambda: [layer.losses() for layer in layers],
    )
