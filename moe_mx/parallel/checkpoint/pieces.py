"""A model's tensors by name, and the pieces of them that this rank holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_mx.formats.trainable import stored_form
from moe_mx.parallel.checkpoint.index import CheckpointError
from moe_mx.torch_internals import COMPILED_CHILD, local_offsets

Part = nn.Module | Mapping[str, Tensor]
Model = Part | Sequence[Part]
Samples = dict[tuple[str, torch.Size], tuple[torch.Size, list[float]]]  # by name and offsets: shape, a few values

OWN_NAMES = 'give each pipeline stage names of its own, as nn.ModuleDict({f"stage{number}": stage}) does'


def named_tensors(model: Model) -> dict[str, Tensor]:
    """The tensors themselves, under the names they have without DDP or `torch.compile`."""
    named: dict[str, Tensor] = {}
    for part in _parts(model):
        for name, tensor in _state(part).items():
            if not isinstance(tensor, Tensor):
                raise CheckpointError(f"the model's {name} is a {type(tensor).__name__}, but must be a tensor")
            if tensor.is_meta:
                raise CheckpointError(f"the model's {name} is on the meta device: call to_empty first")
            if named.setdefault(name.replace(f"{COMPILED_CHILD}.", ""), tensor) is not tensor:
                raise CheckpointError(f"two parts of the model have a tensor named {name}: {OWN_NAMES}")
    return named


def plain_tensors(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With trainable codes as their three parts."""
    return {key: part for name, tensor in named.items() for key, part in stored_form(name, tensor).items()}


def names_in_dicts(model: Model) -> list[str]:
    """Those of the tensors that are given by name, and not as part of a module."""
    return list(named_tensors([part for part in _parts(model) if isinstance(part, Mapping)]))


def modules_of(model: Model) -> list[nn.Module]:
    return [module for part in _parts(model) if isinstance(part, nn.Module) for module in part.modules()]


def _parts(model: Model) -> Sequence[Any]:
    return model if isinstance(model, list | tuple) else [model]


def _state(part: object) -> Mapping[str, object]:
    while isinstance(inner := getattr(part, COMPILED_CHILD, None), nn.Module):
        part = inner
    if isinstance(part, DistributedDataParallel):
        part = part.module
    if not isinstance(part, nn.Module | Mapping):
        raise CheckpointError(
            f"model is a {type(part).__name__}, but must be a module, a dict of tensors or a list of those"
        )
    return part.state_dict(keep_vars=True) if isinstance(part, nn.Module) else part


class Held(NamedTuple):
    """A tensor's stored shape, and views of the pieces that are here, by their offsets in it."""

    shape: torch.Size
    pieces: dict[torch.Size, Tensor]


def held(name: str, tensor: Tensor) -> Held:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return Held(tensor.shape, {torch.Size([0] * tensor.ndim): tensor})
    local = tensor.to_local()
    if not local.numel():
        return Held(_stored_shape(name, tensor), {})
    offsets = local_offsets(tensor)
    shape = _stored_shape(name, tensor)
    if shape == tensor.shape:
        return Held(shape, {offsets: local})
    expert, first, row, column = offsets
    rows = ((first + half) * tensor.shape[2] + row for half in range(local.shape[1]))
    return Held(shape, {torch.Size([expert, row, column]): local[:, half] for half, row in enumerate(rows)})


def _stored_shape(name: str, tensor: DTensor) -> torch.Size:
    """A gate_up_proj that is split along its width is [E, 2, I, H]. It is stored as [E, 2 I, H], like any other."""
    if tensor.ndim == 4 and tensor.shape[1] == 2 and "gate_up_proj" in name:
        return torch.Size([tensor.shape[0], 2 * tensor.shape[2], tensor.shape[3]])
    return tensor.shape


def overlap(at: Sequence[int], shape: Sequence[int], other_at: Sequence[int], other_shape: Sequence[int]) -> Any:
    """For two pieces of a tensor, by their offsets and shapes: the index into each of what both hold, or None."""
    sides = zip(at, shape, other_at, other_shape, strict=True)
    spans = [(max(ours, theirs), min(ours + m, theirs + n)) for ours, m, theirs, n in sides]
    if any(start >= end for start, end in spans):
        return None
    return [tuple(slice(a - o, b - o) for (a, b), o in zip(spans, offsets, strict=True)) for offsets in (at, other_at)]


def on_host(tensor: Held) -> Held:
    """A copy that later steps leave as it is."""
    return Held(tensor.shape, {offsets: piece.to("cpu", copy=True) for offsets, piece in tensor.pieces.items()})


def sample_weights(named: Mapping[str, Tensor]) -> Samples:
    """Leaves out vectors that are no parameters: statistics, such as a batch norm's, may differ between replicas."""
    samples: Samples = {}
    for name, tensor in named.items():
        if isinstance(tensor, nn.Parameter) or (tensor.ndim > 1 and tensor.is_floating_point()):
            shape, pieces = held(name, tensor)
            for offsets, piece in pieces.items():
                values = piece.flatten()[:: piece.numel() // 16 + 1]
                samples[name, offsets] = shape, values.cpu().float().tolist()
    return samples


def check_replicas(of_ranks: Sequence[Samples]) -> None:
    """Weights that differ by more than rounding are no replicas, and could not be loaded at another world size."""
    first: dict[tuple[str, torch.Size], int] = {}
    for rank, samples in enumerate(of_ranks):
        for key, (shape, values) in samples.items():
            other = first.setdefault(key, rank)
            its_shape, its_values = of_ranks[other][key]
            alike = shape == its_shape and len(values) == len(its_values)
            if not alike or math.dist(values, its_values) > 1e-4 * math.hypot(*values):
                raise CheckpointError(
                    f"ranks {other} and {rank} hold different weights under the one name {key[0]}: {OWN_NAMES}"
                )
