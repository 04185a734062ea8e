"""Checkpoints that are replaced atomically, load at any world size or layout, and hold no code.

With a process group, every rank calls `save` and `load`, and an error on one is raised on all.
"""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_mx.files import replacing
from moe_mx.parallel import optimizer_state
from moe_mx.parallel.agreement import is_distributed, together
from moe_mx.parallel.planners import Held, LoadPieces, SavePieces, held
from moe_mx.parallel.storage import INDEX, CheckpointError, Reader, Writer, write_file

__all__ = ["CheckpointError", "exists", "export", "load", "read_extra", "save"]

MODEL = "model/"

StrPath = str | os.PathLike[str]


def save(
    folder: StrPath,
    model: nn.Module | Mapping[str, Tensor],
    optimizer: Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint. One that `folder` already holds stays valid until the new one is complete.

    model: a module, or tensors by name, among which are the optimizer's parameters.
    extra: anything that JSON can hold, such as the step. Rank 0's is kept.
    """
    with together(CheckpointError):
        named = _named_tensors(model)
        state, settings = ({}, {}) if optimizer is None else optimizer_state.flatten(optimizer, named)
        values = {"extra": dict(extra or {}), "optimizer": settings}
        for name, value in values.items():
            try:
                json.dumps(value)
            except (TypeError, ValueError) as error:
                raise CheckpointError(f"{name} holds a value that cannot be saved: {error}") from error
        planner = SavePieces(_pieces(named, state))
    _run(dcp.save, f"cannot save to {folder}", storage_writer=Writer(Path(folder), values), planner=planner)


def load(
    folder: StrPath, model: nn.Module | Mapping[str, Tensor], optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Loads a checkpoint in place and returns its `extra`. Names, shapes and files are checked before anything changes.

    The optimizer may be new. It takes the saved hyperparameters, but keeps its own `fused` and `foreach`.
    """
    with together(CheckpointError):
        reader, named = Reader(Path(folder)), _named_tensors(model)
        _check_fit(named, reader)
        reader.check_files(*((dist.get_rank(), dist.get_world_size()) if is_distributed() else ()))
        state: dict[str, Tensor] = {}
        if optimizer is not None:
            state, restored = optimizer_state.prepare(optimizer, named, reader.values["optimizer"], reader.tensors)
    with together(CheckpointError):
        _read(reader, _pieces(named, state))
    if optimizer is not None:
        optimizer.load_state_dict(restored)
    return reader.values["extra"]


def exists(folder: StrPath) -> bool:
    """Whether a save to `folder` has been completed."""
    return (Path(folder) / INDEX).is_file()


def read_extra(folder: StrPath) -> dict[str, Any]:
    """The `extra` of a checkpoint. Any rank may call it alone."""
    return Reader(Path(folder)).values["extra"]


def export(folder: StrPath, file: StrPath) -> None:
    """Writes the model's whole tensors to one safetensors file. One process calls it, and must have room for them."""
    reader, file = Reader(Path(folder)), Path(file)
    reader.check_files()
    named = {
        name.removeprefix(MODEL): torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
        for name, stored in reader.tensors.items()
        if name.startswith(MODEL)
    }
    _read(reader, _pieces(named, {}))
    try:
        with replacing(file) as draft:
            write_file(draft, named, {"format": "pt"})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {file}: {error}") from error


def _named_tensors(model: nn.Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors themselves, under the names they have without DDP or `torch.compile`."""
    while isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
        model = inner
    if isinstance(model, DistributedDataParallel):
        model = model.module
    if not isinstance(model, nn.Module | Mapping):
        raise CheckpointError(f"model is a {type(model).__name__}, but must be a module or a dict of tensors")
    state = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise CheckpointError(f"the model's {name} is a {type(tensor).__name__}, but must be a tensor")
        if tensor.is_meta:
            raise CheckpointError(f"the model's {name} is on the meta device: call to_empty first")
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}


def _pieces(named: dict[str, Tensor], state: dict[str, Tensor]) -> dict[str, Held]:
    tensors = {MODEL + name: tensor for name, tensor in named.items()} | state
    return {name: held(name, tensor) for name, tensor in tensors.items()}


def _check_fit(named: dict[str, Tensor], reader: Reader) -> None:
    ours = {name: list(held(name, tensor).shape) for name, tensor in named.items()}
    saved = {name.removeprefix(MODEL): list(t.size) for name, t in reader.tensors.items() if name.startswith(MODEL)}
    if differing := [name for name in ours | saved if ours.get(name) != saved.get(name)]:
        name, more = differing[0], f" ({len(differing) - 1} more differ)" if differing[1:] else ""
        raise CheckpointError(
            f"{reader.folder} is of another model: {name} is {saved.get(name, 'missing')} there "
            f"and {ours.get(name, 'missing')} here{more}"
        )


def _read(reader: Reader, pieces: dict[str, Held]) -> None:
    planner = LoadPieces(pieces, reader.tensors)
    _run(dcp.load, f"cannot load {reader.folder}", storage_reader=reader, planner=planner, no_dist=True)


def _run(action: Callable[..., object], failure: str, **arguments: Any) -> None:
    """Calls `dcp.save` or `dcp.load`. The planner holds the tensors, so the state dict is empty."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            action({}, **arguments)
    except dcp.CheckpointException as failed:  # not an Exception, and it wraps KeyboardInterrupt too
        rank, (error, _) = min(failed.failures.items())
        if not isinstance(error, Exception):
            raise error from None
        raise CheckpointError(f"{failure} (on rank {rank}): {error}") from error
