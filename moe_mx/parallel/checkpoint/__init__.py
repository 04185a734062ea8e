"""Checkpoints that are replaced atomically, load at any world size or layout, and hold no code.

With a process group, every rank calls `save` and `load`, and an error on one is raised on all.
"""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_mx.files import replacing
from moe_mx.nn.frozen import is_frozen, measure_range
from moe_mx.parallel.agreement import gather, host_group, is_distributed, together
from moe_mx.parallel.checkpoint import background as in_background
from moe_mx.parallel.checkpoint import optimizer_state, per_rank, saving
from moe_mx.parallel.checkpoint.background import BackgroundSave
from moe_mx.parallel.checkpoint.folder import completed_shards, read_index
from moe_mx.parallel.checkpoint.index import INDEX, CheckpointError, Index
from moe_mx.parallel.checkpoint.optimizer_state import Optimizers
from moe_mx.parallel.checkpoint.pieces import (
    Held,
    Model,
    held,
    modules_of,
    named_tensors,
    names_in_dicts,
    on_host,
    plain_tensors,
    sample_weights,
)
from moe_mx.parallel.checkpoint.storage import check_files, read_pieces, write_file

__all__ = ["CheckpointError", "exists", "export", "load", "read_extra", "save"]

MODEL = "model/"

StrPath = str | os.PathLike[str]
Extra = Mapping[str, Any] | None


@overload
def save(
    folder: StrPath, model: Model, optimizer: Optimizers = ..., extra: Extra = ..., *, background: Literal[True]
) -> BackgroundSave: ...


@overload
def save(
    folder: StrPath, model: Model, optimizer: Optimizers = ..., extra: Extra = ..., *, background: bool = ...
) -> BackgroundSave | None: ...


def save(
    folder: StrPath, model: Model, optimizer: Optimizers = None, extra: Extra = None, *, background: bool = False
) -> BackgroundSave | None:
    """Writes a checkpoint. One that `folder` already holds stays valid until the new one is complete.

    model: a module, tensors by name, or a list of those. The optimizers' parameters are among its tensors.
    optimizer: one, or a list.
    extra: anything that JSON can hold, such as the step. Rank 0's is kept.
    background: returns once this rank's tensors are copied to host memory. Call the result's `wait` before the
        process group ends. The next `save` or `load` waits too.
    """
    in_background.finish()
    group = host_group("checkpoints")  # which also keeps a background save's collectives apart from training's
    with together(CheckpointError, group):
        named = named_tensors(model)
        state, settings = optimizer_state.flatten(optimizer_state.listed(optimizer), named)
        named = plain_tensors(named)
        tensors = _stored_names(named) | state
        plain = {name for name, x in tensors.items() if group is not None and not isinstance(x, DTensor)}
        pieces = {name: on_host(tensor) if background else tensor for name, tensor in _pieces(tensors).items()}
        samples = sample_weights(named) if is_distributed() else {}
        values = {"extra": _as_stored("extra", dict(extra or {})), "optimizer": _as_stored("optimizer", settings)}
    write = functools.partial(saving.write, Path(folder).absolute(), pieces, plain, samples, values, group)
    if background:
        return in_background.start(write)
    write()
    return None


def load(folder: StrPath, model: Model, optimizer: Optimizers = None) -> dict[str, Any]:
    """Loads a checkpoint in place and returns its `extra`. It checks tensors and files before anything changes.

    An optimizer may be new. It takes the saved hyperparameters, but keeps its own `fused` and `foreach`.
    """
    in_background.finish()
    group = host_group("checkpoints")
    with together(CheckpointError, group):
        index, named, optimizers = read_index(Path(folder)), named_tensors(model), optimizer_state.listed(optimizer)
        parts = plain_tensors(named)
        shapes = {name: list(held(name, tensor).shape) for name, tensor in parts.items()}
        sources = per_rank.use_own(index, _stored_names(parts), [MODEL + name for name in names_in_dicts(model)])
    saved = {name.removeprefix(MODEL): list(t.shape) for name, t in index.tensors.items() if name.startswith(MODEL)}
    # Another pipeline stage may hold what this rank lacks.
    unclaimed = set.intersection(*gather(saved.keys() - shapes, group).values())
    unclaimed -= {name.removeprefix(MODEL) for name in per_rank.differing(index)}
    with together(CheckpointError, group):
        _check_fit(shapes, {name: shape for name, shape in saved.items() if name in shapes or name in unclaimed}, index)
        _check_dtypes(parts, index)
        prepared = [optimizer_state.prepare(each, named, index) for each in optimizers]
        check_files(index, *((dist.get_rank(), dist.get_world_size()) if is_distributed() else ()))
    with saving.step(f"cannot load {folder}", group):
        tensors = _stored_names(parts) | {key: tensor for state, _ in prepared for key, tensor in state.items()}
        read_pieces(index, _pieces({sources.get(name, name): tensor for name, tensor in tensors.items()}))
    for module in filter(is_frozen, modules_of(model)):
        measure_range(module)
    for each, (_, restored) in zip(optimizers, prepared, strict=True):
        each.load_state_dict(restored)
    return index.extra


def exists(folder: StrPath) -> bool:
    """Whether a save to `folder` has been completed, whatever has happened to its files since."""
    return (Path(folder) / INDEX).is_file() or bool(completed_shards(Path(folder)))


def read_extra(folder: StrPath) -> dict[str, Any]:
    """The `extra` of a checkpoint. Any rank may call it alone."""
    return read_index(Path(folder)).extra


def export(folder: StrPath, file: StrPath) -> None:
    """Writes the model's whole tensors to one safetensors file. One process calls it, and must have room for them."""
    index, file = read_index(Path(folder)), Path(file)
    check_files(index)
    named = {
        name.removeprefix(MODEL): torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        for name, stored in index.tensors.items()
        if name.startswith(MODEL)
    }
    with saving.step(f"cannot write {file}", None), replacing(file) as draft:
        read_pieces(index, _pieces(_stored_names(named)))
        write_file(draft, named, {"format": "pt"})


def _as_stored(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """A copy, which the caller cannot change while it is being written."""
    try:
        return json.loads(json.dumps(values))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} holds a value that cannot be saved: {error}") from error


def _stored_names(named: dict[str, Tensor]) -> dict[str, Tensor]:
    return {MODEL + name: tensor for name, tensor in named.items()}


def _pieces(tensors: dict[str, Tensor]) -> dict[str, Held]:
    return {name: held(name, tensor) for name, tensor in tensors.items()}


def _check_fit(ours: dict[str, list[int]], saved: dict[str, list[int]], index: Index) -> None:
    if differing := [name for name in ours | saved if ours.get(name) != saved.get(name)]:
        name, more = differing[0], f" ({len(differing) - 1} more differ)" if differing[1:] else ""
        raise CheckpointError(
            f"{index.folder} is of another model: {name} is {saved.get(name, 'missing')} there "
            f"and {ours.get(name, 'missing')} here{more}"
        )


def _check_dtypes(ours: dict[str, Tensor], index: Index) -> None:
    """Floats are cast. Integers may be codes or the bits of scales, which a cast would ruin."""
    for name, tensor in ours.items():
        saved = index.tensors[MODEL + name].dtype
        if saved != tensor.dtype and not (saved.is_floating_point and tensor.is_floating_point()):
            raise CheckpointError(
                f"{index.folder} is of another model: {name} is {saved} there and {tensor.dtype} here. Make, load or "
                "quantize this model the way that one was"
            )
