"""`moe-mx finetune`: further training of a Hugging Face MoE."""

import argparse
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moe_mx.config import Config
from moe_mx.errors import UsageError, require
from moe_mx.integrations.checkpoints.writing.gathering import whole
from moe_mx.integrations.conversion import convert
from moe_mx.parallel import Layout
from moe_mx.recipes.data.corpus import Sequences, Stream
from moe_mx.recipes.data.packing import Conversations
from moe_mx.recipes.data.shards import Shard
from moe_mx.recipes.data.tokenizer import Answers, Tokenizer
from moe_mx.recipes.data.tokens import remembered
from moe_mx.recipes.hf import lora, memory, result, spreading
from moe_mx.recipes.hf.causal_lm import BatchLoss, decoder_parts, packing_method
from moe_mx.recipes.hf.pretrained import MODEL_FILES, TOKENIZER_FILES, Pretrained, few, fingerprint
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
    add_names = functools.partial(parser.add_argument, nargs="+", action="extend", default=[])
    add_names("--only", metavar="PATTERN", help="train just these parameters, such as '*.experts.*'")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train adapters beside quantized experts")
    add_names("--lora-modules", metavar="NAME", help="dense layers to adapt too: q_proj v_proj, or all-linear")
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
        require("--lora", "peft", "accelerate")


def make_recipe(args: argparse.Namespace, ranks: Ranks) -> Recipe:
    _check_options(args)
    base = Pretrained(args.model)
    config = base.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or DEFAULTS["sequence_length"]
    defaults = DEFAULTS | {"sequence_length": min(DEFAULTS["sequence_length"], longest)}
    defaults |= {"learning_rate": lora.LEARNING_RATE} if args.lora else {}
    if parse(Settings, apply_options({"training": dict(defaults)}, args)).training.trainable_codes:
        if args.lora:
            raise UsageError("--lora freezes the experts' codes, and --trainable-codes trains them; give one of them")
        defaults["max_grad_norm"] = 0.0  # Each tile's update is clipped anyway, and the gradients need not be kept.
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
    tokenizer = base.tokenizer, fingerprint(base.files(TOKENIZER_FILES))

    def cut(shards: Sequence[Shard], length: int) -> Sequences:
        return Conversations(shards[0], length, args.packing) if args.loss_on == "answers" else Stream(shards, length)

    return Recipe(
        Path(args.model).resolve().name,
        {"name": base.full_name, "only": args.only} | {option: getattr(args, option) for option in OPTIONS},
        OPTIONS,
        settings.training,
        settings.mxfp8,
        encoder(*tokenizer, config.vocab_size, base.stops, length, is_adapter=bool(args.lora)),
        lambda out: build(args, settings, base, out, ranks),
        cut,
        functools.partial(_inspect, args, settings.training, base, ranks),
    )


def _inspect(args: argparse.Namespace, training: Training, base: Pretrained, ranks: Ranks, out: Path) -> dict[str, Any]:
    """A checkpoint holds only what is trained, so a run can go on only with the very model that it began with."""
    result.check_names(out)
    code_bytes = None if args.precision == "bf16" else base.code_bytes
    job = memory.Job(training, ranks.size, ranks.dtype.itemsize, code_bytes, args.lora, args.only)
    memory.check_fits(base.outlines()[-1], job, ranks, full_sequences=args.loss_on == "all")
    base.download()
    files = base.files((*MODEL_FILES, *TOKENIZER_FILES))
    if not Path(base.name).is_dir():  # Saving the result downloads more of them.
        names = folder.earlier_run(out).get("settings", {}).get("model.files") or [file.name for file in files]
        files = [file for file in files if file.name in names]
    known = remembered(out / folder.CACHE / "model.json", "model", files, lambda: {"sha256": fingerprint(files)})
    return {"model.files_sha256": known["sha256"], "model.files": [file.name for file in files]}


def build(args: argparse.Namespace, settings: Settings, base: Pretrained, out: Path, ranks: Ranks) -> Task:
    from moe_mx.integrations.checkpoints.writing.origin import note_origin

    training, layout = settings.training, ranks.layout(settings.training.ep)
    codes, packs = training.trainable_codes, args.loss_on == "answers" and args.packing
    model, packing = _load_converted(args, settings, base, ranks, layout), None
    is_spread = model is not None and layout is not None  # Then no rank can run the model alone.
    if model is None:
        model = _load_floats(base, ranks)
    if base.quantized and not (codes or args.lora):
        ranks.say("note: the quantized weights of --model are expanded to floats; --trainable-codes keeps the experts")
    if packs and not is_spread:
        packing = ranks.first(lambda: packing_method(model, training.sequence_length))
    if args.precision == "mxfp8":
        try:
            report = convert(model, settings.mxfp8)
        except ValueError as error:
            raise UsageError(f"--model {args.model} has no experts to run in MXFP8: {error}") from None
        ranks.say(str(report) if report.skipped else f"converted the experts of {len(report.converted)} layers")
    model.name_or_path = base.full_name  # where the result finds all else that the model came with
    note_origin(model, base.folder)
    if args.only:
        _freeze_all_but(model, args.only)
    for name, parameter in model.named_parameters() if codes else ():  # Text gives a tower no gradient.
        parameter.requires_grad &= name.startswith(tuple(f"{part}." for part in decoder_parts(model)))
    if training.recompute:
        # Later releases of transformers rename it.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    loss = BatchLoss(model)
    if args.lora:
        model = lora.add_adapters(model, args.lora, args.lora_modules, base)
        ranks.say(lora.summary(model))
    else:
        ranks.first(lambda: result.name_what_is_left_behind(base))
    masters = MasterWeights(model) if layout is None and not codes else None
    if layout is not None:
        spreading.spread(model, layout, ranks.dtype if codes else torch.float32, ranks)
    loss.packing = packing_method(model, training.sequence_length) if packs and is_spread else packing

    def write(draft: Path) -> None:
        if args.lora:
            trained = {name: whole(name, p).cpu() for name, p in model.named_parameters() if p.requires_grad}
            ranks.first(lambda: lora.write_adapter(model, base, draft, trained))
        else:
            result.write_model(model, draft, codes, ranks)

    def finish(stops: Sequence[int]) -> None:
        result.save(write, base, stops, out, ranks)
        ranks.say(f"{'adapter' if args.lora else 'model'}: {out}")

    def take_loads() -> list[torch.Tensor]:
        return [ranks.sum(load) for load in loss.counter.take()]

    if args.lora:
        size = sum(p.numel() * p.itemsize for p in model.parameters() if p.requires_grad)
    else:
        size = result.model_bytes(model, codes, ranks)
    return Task(model, masters, functools.partial(loss, model), take_loads, finish, size)


def _load_converted(
    args: argparse.Namespace, settings: Settings, base: Pretrained, ranks: Ranks, layout: Layout | None
) -> Any:
    """A model whose experts are read a few at a time, and on each rank only its share. None if it cannot be had so."""
    options: dict[str, Any] = {"dtype": ranks.dtype, "device_map": ranks.device if layout is None else "cpu"}
    if args.precision == "bf16":
        return None
    if settings.training.trainable_codes:
        options |= {"format": "e4m3", "trainable": True}
    elif args.lora:
        options |= {"format": None if base.quantized else "e4m3"}
    elif layout is not None and layout.ep == ranks.size and len(base.outlines()) == 1:
        # With fewer expert ranks, FSDP2 would gather these masters as they are loaded: in float32.
        options |= {"trainable": True, "dtype": torch.float32}
    else:
        return None
    return ranks.each(lambda: base.load_converted(config=settings.mxfp8, layout=layout, **options))


def _load_floats(base: Pretrained, ranks: Ranks) -> Any:
    def load() -> Any:
        model, missing = base.load(ranks.dtype)
        if missing:
            ranks.say(f"note: --model lacks tensors, which start from random values: {few(missing)}")
        return model

    return load().to(ranks.device) if ranks.control is None else spreading.on_first_rank(load, ranks)


def _freeze_all_but(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters())
    model.requires_grad_(False)
    for pattern in patterns:
        if not (chosen := [name for name in parameters if fnmatchcase(name, pattern)]):
            known = ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in parameters))
            raise UsageError(f"--only is {pattern!r}, which names no parameter. The model has: {known}")
        for name in chosen:
            parameters[name].requires_grad_()
