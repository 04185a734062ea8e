"""`moe-mx finetune`: further training of a Hugging Face MoE."""

import argparse
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.integrations.conversion import convert
from moe_mx.recipes.data.corpus import Sequences, Stream
from moe_mx.recipes.data.packing import Conversations
from moe_mx.recipes.data.shards import Shard
from moe_mx.recipes.data.tokenizer import Answers, Tokenizer
from moe_mx.recipes.data.tokens import remembered
from moe_mx.recipes.hf import lora, result, spreading
from moe_mx.recipes.hf.causal_lm import BatchLoss, packing_method
from moe_mx.recipes.hf.pretrained import MODEL_FILES, TOKENIZER_FILES, Pretrained, fingerprint
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.learner import Task
from moe_mx.recipes.run.masters import MasterWeights
from moe_mx.recipes.run.options import add_paths, add_shared_arguments, apply_options
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.recipe import Recipe, run_recipe
from moe_mx.recipes.run.settings import Training, parse

DEFAULTS = {
    "steps": 100,
    "sequence_length": 512,
    "batch_size": 8,
    "learning_rate": 2e-5,
    "weight_decay": 0.0,
    "eval_every": 50,
    "eval_sequences": 64,
}
# The options that are part of a run's settings, with their defaults.
OPTIONS = {"loss_on": "all", "packing": True, "lora": 0, "lora_modules": []}


@dataclass(frozen=True)
class Settings:
    training: Training
    mxfp8: Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face MoE language model")
    add_paths(parser, "--data", "text, or records in JSON, CSV or parquet, or folders of them", required=True)
    parser.add_argument(
        "--loss-on", choices=["all", "answers"], default="all", help="'answers' is instruction tuning (default: all)"
    )
    parser.add_argument(
        "--no-packing", dest="packing", action="store_false", help="with --loss-on answers, one conversation a sequence"
    )
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="PATTERN", help="train just these parameters, such as '*.experts.*'"
    )
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train adapters beside quantized experts")
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        default=[],
        metavar="NAME",
        help="dense layers to adapt too: q_proj v_proj, or all-linear",
    )
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_recipe(args, make_recipe)


def _check_options(args: argparse.Namespace) -> None:
    source = Path(args.model)
    if source.is_dir() and args.out is not None and source.resolve() == args.out.resolve():
        raise UsageError(f"--model and --out are both {source}; give the run a folder of its own")
    if not args.packing and args.loss_on != "answers":
        raise UsageError("--no-packing needs --loss-on answers")
    if not 0 <= args.lora <= lora.MAX_RANK:
        raise UsageError(f"--lora is {args.lora}, but must be a rank from 1 to {lora.MAX_RANK}")
    if args.lora_modules and not args.lora:
        raise UsageError("--lora-modules needs --lora")
    if args.lora and args.only:
        raise UsageError("--lora trains adapters, and --only the model's own parameters; give one of them")
    if args.lora:
        lora.check_installed()


def make_recipe(args: argparse.Namespace, ranks: Ranks) -> Recipe:
    _check_options(args)
    base = Pretrained(args.model)
    config = base.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or DEFAULTS["sequence_length"]
    defaults = DEFAULTS | {"sequence_length": min(DEFAULTS["sequence_length"], longest)}
    defaults |= {"learning_rate": lora.LEARNING_RATE} if args.lora else {}
    settings = parse(Settings, apply_options({"training": defaults}, args))
    if settings.training.compile:
        raise UsageError("training.compile is a setting of train, not of finetune")
    if settings.training.ep > 1 and args.precision == "bf16":
        raise UsageError("--ep shares out converted experts, and --precision bf16 converts none; use --ep 1")
    length = settings.training.sequence_length
    if length > (getattr(config, "max_position_embeddings", None) or length):
        ranks.say(
            f"note: --sequence-length is {length}, but the model was made for {longest} positions "
            "(max_position_embeddings); it has never seen the later ones, and a server will not use them"
        )
    encoder = Answers if args.loss_on == "answers" else Tokenizer

    def cut(shards: Sequence[Shard], length: int) -> Sequences:
        return Conversations(shards[0], length, args.packing) if args.loss_on == "answers" else Stream(shards, length)

    return Recipe(
        Path(args.model).resolve().name,
        {"name": base.full_name, "only": args.only} | {option: getattr(args, option) for option in OPTIONS},
        OPTIONS,
        settings.training,
        settings.mxfp8,
        encoder(base.tokenizer, fingerprint(base.files(TOKENIZER_FILES)), config.vocab_size, base.stops, length),
        lambda out: build(args, settings, base, out, ranks),
        cut,
        functools.partial(_inspect, base),
    )


def _inspect(base: Pretrained, out: Path) -> dict[str, Any]:
    """A checkpoint holds only what is trained, so a run can go on only with the very model that it began with."""
    result.check_names(out)
    base.download()
    files = base.files((*MODEL_FILES, *TOKENIZER_FILES))
    known = remembered(out / folder.CACHE / "model.json", "model", files, lambda: {"sha256": fingerprint(files)})
    return {"model.files_sha256": known["sha256"]}


def build(args: argparse.Namespace, settings: Settings, base: Pretrained, out: Path, ranks: Ranks) -> Task:
    model = _load(args, settings.mxfp8, base, ranks)
    packing = None
    if args.loss_on == "answers" and args.packing:
        packing = ranks.first(lambda: packing_method(model, settings.training.sequence_length))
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
    loss = BatchLoss(model, packing)
    if args.lora:
        model = lora.add_adapters(model, args.lora, args.lora_modules, base)
        ranks.say(lora.summary(model))
    size = sum(p.nbytes for p in model.parameters() if p.requires_grad or not args.lora)
    ranks.first(lambda: result.check_space(out, size))
    masters = MasterWeights(model) if ranks.control is None else None
    if masters is None:
        spreading.spread(model, settings.training.ep, ranks)

    def save(stops: Sequence[int], tensors: dict[str, Tensor] | None = None) -> None:
        """tensors: whole ones, if the model's are sharded."""
        if args.lora:
            return result.save(functools.partial(lora.write_adapter, model, tensors, base), base, stops, out)
        whole = model
        if tensors is not None:
            whole, _ = base.load(ranks.dtype)
            whole.load_state_dict(tensors)
        result.save(functools.partial(result.write_model, whole), base, stops, out)

    def finish(stops: Sequence[int]) -> None:
        if masters:
            save(stops)
        else:
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            spreading.gather(trained if args.lora else model, out, ranks, functools.partial(save, stops))
        ranks.say(f"{'adapter' if args.lora else 'model'}: {out}")

    return Task(
        model,
        masters,
        functools.partial(loss, model),
        lambda: [ranks.sum(load) for load in loss.counter.take()],
        finish,
    )


def _load(args: argparse.Namespace, config: Config, base: Pretrained, ranks: Ranks) -> Any:
    def floats() -> Any:
        model, notes = base.load(ranks.dtype)
        for note in [] if args.lora else notes + result.left_behind(base):
            ranks.say(f"note: {note}")
        return model

    if args.lora and args.precision == "mxfp8":
        return ranks.each(lambda: base.load_quantized(ranks.dtype, ranks.device, config))
    return floats().to(ranks.device) if ranks.control is None else spreading.on_first_rank(floats, ranks)


def _freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters())
    model.requires_grad_(False)
    for pattern in patterns:
        if not (chosen := [name for name in parameters if fnmatchcase(name, pattern)]):
            known = ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in parameters))
            raise UsageError(f"--only is {pattern!r}, which names no parameter. The model has: {known}")
        for name in chosen:
            parameters[name].requires_grad_()
