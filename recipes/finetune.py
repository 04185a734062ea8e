"""`moe-mx finetune`: further training of a Hugging Face MoE."""

import argparse
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.integrations.conversion import convert
from moe_mx.parallel import checkpoint
from moe_mx.recipes.learner import Task, sequence_losses
from moe_mx.recipes.loop import Recipe, run_recipe
from moe_mx.recipes.masters import MasterWeights
from moe_mx.recipes.options import add_shared_arguments, apply_options
from moe_mx.recipes.preset import Training, parse
from moe_mx.recipes.pretrained import LoadCounter, Tokenizer, load_config, load_model, save_model
from moe_mx.recipes.ranks import Ranks

DEFAULTS = {
    "steps": 100,
    "sequence_length": 512,
    "batch_size": 8,
    "learning_rate": 2e-5,
    "weight_decay": 0.0,
    "eval_every": 50,
    "eval_sequences": 64,
}


@dataclass(frozen=True)
class Settings:
    training: Training
    mxfp8: Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face MoE language model")
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="PATH",
        help="text or JSONL files, or folders of them",
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="PATTERN", help="train just these parameters, such as '*.experts.*'"
    )
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_recipe(args, make_recipe)


def make_recipe(args: argparse.Namespace, ranks: Ranks) -> Recipe:
    source = Path(args.model)
    if source.is_dir() and args.out is not None and source.resolve() == args.out.resolve():
        raise UsageError(f"--model and --out are both {source}; give the run a folder of its own")
    config = load_config(args.model)
    longest = getattr(config, "max_position_embeddings", None) or DEFAULTS["sequence_length"]
    defaults = DEFAULTS | {"sequence_length": min(DEFAULTS["sequence_length"], longest)}
    settings = parse(Settings, apply_options({"training": defaults}, args))
    if settings.training.compile:
        raise UsageError("training.compile is a setting of train, not of finetune")
    if settings.training.ep > 1 and args.precision == "bf16":
        raise UsageError("--ep shares out converted experts, and --precision bf16 converts none; use --ep 1")
    tokenizer = Tokenizer(args.model, config.vocab_size)
    return Recipe(
        source.resolve().name,
        {"name": str(source.resolve()) if source.is_dir() else args.model, "only": args.only},
        settings.training,
        settings.mxfp8,
        tokenizer,
        lambda: build(args, settings, tokenizer, ranks),
    )


def build(args: argparse.Namespace, settings: Settings, tokenizer: Tokenizer, ranks: Ranks) -> Task:
    model = load_model(args.model, ranks.dtype)
    if args.precision == "mxfp8":
        try:
            report = convert(model, settings.mxfp8)
        except ValueError as error:
            raise UsageError(f"--model {args.model} has no experts to run in MXFP8: {error}") from None
        ranks.say(str(report) if report.skipped else f"converted the experts of {len(report.converted)} layers")
    if args.only:
        _freeze_all_but(model, args.only)
    if settings.training.recompute:
        # Later releases of transformers rename it.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if ranks.control is None:
        masters = MasterWeights(model.to(ranks.device))
    else:
        masters = None
        _shard(model, settings.training.ep, ranks)
    counter = LoadCounter(model)

    def losses(tokens: Tensor) -> Tensor:
        outputs = model(input_ids=tokens[:, :-1], use_cache=False)
        return sequence_losses(outputs.logits, tokens[:, 1:]) + _balancing(model, outputs)

    def finish(out: Path) -> None:
        if masters:
            save_model(model, tokenizer, out)
        else:
            _save_sharded(model, args.model, tokenizer, out, ranks)
        ranks.say(f"model: {out}")

    return Task(model, masters, losses, lambda: [ranks.sum(load) for load in counter.take()], finish)


def _shard(model: Any, ep: int, ranks: Ranks) -> None:
    """Moves one block at a time to the GPU, so that none ever holds the whole model."""
    shard = ranks.sharder(ep)
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    try:
        for module in (*reversed(blocks), model):
            shard(module.to(ranks.device, torch.float32))
    except ValueError as error:
        raise UsageError(f"the model cannot be sharded: {error}") from None


def _save_sharded(model: nn.Module, name: str, tokenizer: Tokenizer, out: Path, ranks: Ranks) -> None:
    """The shards meet on the disk, and rank 0 reads them into a whole model in its host memory."""
    shards = out / ".shards.partial"
    checkpoint.save(shards, model)

    def save() -> None:
        checkpoint.export(shards, shards / "whole")
        whole = load_model(name, ranks.dtype)
        whole.load_state_dict(load_file(shards / "whole"))
        save_model(whole, tokenizer, out)
        shutil.rmtree(shards)

    ranks.first(save)


def _freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters())
    model.requires_grad_(False)
    for pattern in patterns:
        if not (chosen := [name for name in parameters if fnmatchcase(name, pattern)]):
            known = ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in parameters))
            raise UsageError(f"--only is {pattern!r}, which names no parameter. The model has: {known}")
        for name in chosen:
            parameters[name].requires_grad_()


def _balancing(model: Any, outputs: Any) -> Tensor | float:
    """Zero, with the gradient of the model's auxiliary loss if its config asks for one. The logged loss stays pure."""
    aux_loss = getattr(outputs, "aux_loss", None)
    if not isinstance(aux_loss, Tensor):
        return 0.0
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * (aux_loss - aux_loss.detach())
