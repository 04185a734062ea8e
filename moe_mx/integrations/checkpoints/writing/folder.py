"""Writes a model's stream of tensors as a folder, whole or not at all."""

import collections
import contextlib
import copy
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from torch import nn

from moe_mx.files import sync
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.shards import read_json
from moe_mx.integrations.checkpoints.writing import files, formats
from moe_mx.integrations.checkpoints.writing.companions import companions
from moe_mx.integrations.checkpoints.writing.naming import skip_list
from moe_mx.integrations.checkpoints.writing.report import ExportReport
from moe_mx.integrations.checkpoints.writing.stream import Pairs, Stream
from moe_mx.parallel.agreement import together

# transformers spells MXFP8's scales otherwise than vLLM, so it gets its own copy of them and an index that lists that.
TRANSFORMERS_INDEX = "transformers.safetensors.index.json"


def check_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists, and an export overwrites nothing: name a new or empty folder")
    if os.path.ismount(path):
        raise FileExistsError(f"{folder} is a mount point, which no finished draft can replace: name {path / 'model'}")
    return path


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """An empty folder beside the target. It has the same name each time, so what a killed export left is removed."""
    hidden = target.with_name(f".{target.name}.partial")
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(hidden / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise FileExistsError(f"another export is writing {target}: wait for it, or name another folder") from None
    try:
        with lock:
            shutil.rmtree(hidden / "model", ignore_errors=True)
            (hidden / "model").mkdir()
            yield hidden / "model"
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _write_tensors(stream: Stream, pairs: Pairs, folder: Path) -> None:
    limit = files.SHARD_BYTES
    if stream.sharded and stream.quantized:  # so that the rank that writes holds less than a layer more
        limit = min(limit, max(projection.weight.nbytes for projection in stream.quantized) // 4)
    twice = stream.format == "mxfp8" and stream.has_native_names
    stems = ("model", "scales", "transformers/scales") if twice else ("model",)
    weights, *scales = writers = [files.ShardWriter(folder, stem, limit) for stem in stems]
    for key, x in pairs:
        if scales and key.endswith(".weight_scale"):
            scales[0].add(key, x)
            scales[1].add(f"{key}_inv", x)
        else:
            weights.add(key, x)
    for writer in writers:
        writer.close()
    files.write_index(writers[:2])
    if scales:
        files.write_index([weights, scales[1]], TRANSFORMERS_INDEX)


def _architectures(stream: Stream) -> list[str]:
    """The checkpoint's own, by which servers pick their class, unless the model has another head than it had."""
    own = type(stream.names.model).__name__
    theirs = stream.origin and stream.is_of_origins_family and stream.origin.config.get("architectures")
    named = theirs or stream.model.config.architectures
    same_head = named and named[0].rpartition("For")[2] == own.rpartition("For")[2]
    return named if named and (same_head or stream.part) else [own]


def _config(stream: Stream) -> dict[str, Any]:
    own = copy.deepcopy(stream.model.config)
    dtype = stream.dtype if stream.format == "bf16" else stream.model.dtype
    for part in (own, *filter(None, (getattr(own, name, None) for name in own.sub_configs))):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    if stream.untied:
        own.tie_word_embeddings = own.get_text_config().tie_word_embeddings = False
    config = json.loads(own.to_json_string())
    if stream.origin and stream.part:
        shared = {key: config[key] for key in ("dtype", "tie_word_embeddings") if key in config}
        config = stream.origin.config | shared | {stream.part: config}
    for key in ("quantization_config", "torch_dtype", "transformers_weights"):
        config.pop(key, None)
    config["architectures"] = _architectures(stream)
    if stream.format == "bf16":
        return config

    names = list(filter(None, (stream.per_expert[projection.key] for projection in stream.quantized)))
    quantized = {*stream.experts, *(start.rstrip(".") for found in names for start, _ in found.parts)}
    gpt_oss = formats.is_gpt_oss(stream.quantized[0])
    skipped = skip_list(stream.unquantized, quantized)
    config["quantization_config"] = formats.quantization_config(stream.format, gpt_oss, skipped)
    if not stream.has_native_names:
        config |= saved.NOT_FOR_TRANSFORMERS
        stream.report.notes.append("servers and moe_mx.load_pretrained read this; transformers needs format='bf16'")
    elif stream.format == "mxfp8":
        config["transformers_weights"] = TRANSFORMERS_INDEX
    return config


def _write_companions(stream: Stream, tokenizer: Any, folder: Path) -> None:
    """The files of the model's checkpoint, and over them those of `tokenizer`."""
    origin, given = stream.origin, Path(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
    if tokenizer is not None and given is None:
        tokenizer.save_pretrained(given := folder)
    if origin:
        if cause := origin.fetch_companions():
            stream.report.warn(f"only those files of {origin.name} that are in the cache are copied: {cause}")
        origin.check_files(given)
        origin.check_vocabulary(given, getattr(stream.model.config.get_text_config(), "vocab_size", None))
    elif stream.model.name_or_path:
        stream.report.warn(
            f"{stream.model.name_or_path} is not found, so its other files and tensors are not in the export. "
            "To have them, set model.name_or_path to the folder that you loaded"
        )
    for name, path in companions(origin.folder if origin else None, given).items():
        if path != folder / name:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if not stream.model.can_generate():
        return
    generation = copy.deepcopy(stream.model.generation_config)
    ends = [generation.eos_token_id]  # a tuning may have taught the model others
    if given and given != folder:
        if (given / "generation_config.json").is_file():
            ends.append(read_json(given / "generation_config.json").get("eos_token_id"))
        has_own = (given / "tokenizer_config.json").is_file()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if has_own else None
    ends.append(getattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token_id", None))
    own, *others = ([end] if isinstance(end, int) else list(end or ()) for end in ends)
    if added := [end for end in dict.fromkeys(itertools.chain(*others)) if end not in own]:
        generation.eos_token_id = own + added
    # Its `save_pretrained` refuses some settings that published models have.
    generation.to_json_file(folder / "generation_config.json")


def export(
    model: nn.Module,
    folder: Any,
    format: str | None,
    merge: bool | str | None,
    tokenizer: Any,
    dtype: torch.dtype = torch.bfloat16,
) -> ExportReport:
    if isinstance(tokenizer, str | os.PathLike) and not Path(tokenizer).is_dir():
        raise ValueError(f"tokenizer is {tokenizer!r}, but must be a tokenizer, a processor or a folder that exists")
    stream = Stream(model, format, merge, to_files=True, dtype=dtype)
    stream.report.folder, pairs = Path(folder), iter(stream)
    writes = not stream.sharded or dist.get_rank() == 0

    def agreed() -> contextlib.AbstractContextManager[None]:
        return together(OSError) if stream.sharded else contextlib.nullcontext()

    with contextlib.ExitStack() as stack:
        with agreed():
            if writes:
                target = check_folder(folder)
                draft = stack.enter_context(_draft_of(target))
                _write_companions(stream, tokenizer, draft)
        with agreed():
            try:
                if writes:
                    _write_tensors(stream, pairs, draft)
                    text = json.dumps(_config(stream), indent=2, sort_keys=True)
                    (draft / "config.json").write_text(text, encoding="utf-8")
                    for file in draft.rglob("*.safetensors"):  # safetensors hides them from a server's own user
                        shutil.copymode(draft / "config.json", file)
                    for file in (*draft.rglob("*"), draft):
                        sync(file)
            except SafetensorError as error:
                raise OSError(f"cannot write {folder}: {error}") from error
            finally:
                if stream.sharded:  # every rank takes part in each gather, also after its disk has failed
                    collections.deque(pairs, maxlen=0)
        with agreed():
            if writes:
                draft.rename(target)  # which fails if anything has appeared there since
                sync(target.parent)
    for old in sorted(target.parent.glob(f".{'[0-9a-f]' * 32}.partial/")) if writes else ():
        stream.report.notes.append(f"{old} was left by an export that was killed: delete it")
    return stream.report
