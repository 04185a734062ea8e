"""Decides how each experts module is held, and fills this rank's part of it from the files, one expert at a time."""

import dataclasses
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_mx.formats.codes import Codes
from moe_mx.formats.trainable import TrainableCodes, stored_form
from moe_mx.integrations import quantizing
from moe_mx.integrations.checkpoints.load_report import Reading
from moe_mx.integrations.checkpoints.sources import Matrix, Source
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import ceil_div
from moe_mx.nn.frozen import Frozen, freeze, make_trainable, parameters_of, projections
from moe_mx.parallel.checkpoint.pieces import held, overlap

# By projection and expert: how many values rounding changed, and the squared norms of the change and of the values.
Changes = dict[tuple[str, int], list[float]]


def write(name: str, target: Tensor, x: Tensor, first: int = 0) -> None:
    """Copies x to `target[first : first + len(x)]`, as far as this rank holds that."""
    for offsets, piece in held(name, target).pieces.items():
        if boxes := overlap(offsets, piece.shape, (first, *[0] * (x.ndim - 1)), x.shape):
            piece[boxes[0]] = x[boxes[1]]


def _held_experts(name: str, target: Tensor) -> set[int]:
    return {first + n for (first, *_), piece in held(name, target).pieces.items() for n in range(len(piece))}


def _change(values: Tensor, codes: Codes) -> Tensor:
    values = values.float()
    change = codes.values().sub_(values)
    return torch.stack([change.count_nonzero().double(), *(x.square().sum().double() for x in (change, values))])


class Run(NamedTuple):
    """Rows of one expert that are coded together."""

    codes: Codes
    remainder: Tensor | None
    change: Tensor  # as in `Changes`


@dataclass
class Plan:
    """How one experts module is to be held and filled."""

    sources: dict[str, Source]
    frozen: Frozen  # of floats, it gives the shapes and the files' padding
    format: str | None  # None for floats
    scales: dict[str, torch.dtype]

    def room(self, name: str, floats: Tensor) -> Tensor:
        """On meta, and as large as the projection will be."""
        if self.format is None:
            return floats
        experts, rows, depth = self.frozen.stored_shape(name)
        size = 2 * depth if self.frozen.trainable else FORMATS[self.format].bytes_for(depth)
        return floats.new_empty((experts, rows, size), dtype=torch.uint8)

    def allocate(self, module: nn.Module, device: torch.device) -> None:
        """Replaces the module's projections, which are floats on meta."""
        if self.format is None:
            for name in self.sources:
                module.register_parameter(name, nn.Parameter(torch.empty_like(getattr(module, name), device=device)))
            return
        frozen = dataclasses.replace(self.frozen, dtype=module.get_parameter("down_proj").dtype)
        room = {
            name: Codes.empty(frozen.stored_shape(name), self.format, device, self.scales[name]) for name in self.scales
        }
        freeze(module, frozen, {name: parameters_of(codes) for name, codes in room.items()})
        if frozen.trainable:
            make_trainable(module)

    def fill(self, module: nn.Module, rounding: str) -> Changes:
        changes: Changes = {}
        for name, source in self.sources.items():
            targets = stored_form(name, module.get_parameter(name).detach())
            if self.format and not self.frozen.trainable:
                targets[f"{name}_scales"] = module.get_parameter(f"{name}_scales")
            mine = sorted(set().union(*(_held_experts(key, target) for key, target in targets.items())))
            # What has been read counts as memory until the files are unmapped, but opening them again takes time.
            step = ceil_div(len(source.experts), 8)
            for start in range(0, len(mine), step):
                for expert in mine[start : start + step]:
                    changes[name, expert] = self._fill_expert(name, expert, targets, rounding)
                source.pieces[0].stored.shards.release()
        return changes

    def _fill_expert(self, name: str, expert: int, targets: dict[str, Tensor], rounding: str) -> list[float]:
        parts, device = self.sources[name].experts[expert], targets[name].device
        if self.format is None:
            contents, change = [self._floats(name, parts, device)], torch.zeros(3)
        else:
            contents, change = self._coded(name, parts, device, rounding)
        for (key, target), x in zip(targets.items(), contents, strict=True):
            write(key, target, x, expert)
        return change.tolist()

    def _floats(self, name: str, parts: list[Matrix], device: torch.device) -> Tensor:
        w = self.frozen.unpad(name, torch.cat([part.values(device) for part in parts], 1))
        return w.mT if self.frozen.transposed else w

    def _coded(
        self, name: str, parts: list[Matrix], device: torch.device, rounding: str
    ) -> tuple[list[Tensor], Tensor]:
        """One expert's codes, scales and any remainder as the module stores them, and what rounding changed."""
        # Parts that are rounded share their tiles, unless padding or a part that is kept sets them apart.
        apart = self.frozen.padded or any(part.format == self.format for part in parts)
        runs = [self._run(run, device, rounding) for run in ([[part] for part in parts] if apart else [parts])]

        def joined(tensors: Iterable[Any]) -> Tensor:
            whole = torch.cat(list(tensors), 1)
            return whole if self.sources[name].own else self.frozen.pad(whole, 2 if name == "down_proj" else 1)

        scales = torch.cat([run.codes.float_scales() for run in runs], 1)
        if self.scales[name].is_floating_point:
            scales = scales.view(torch.int32)
        else:
            scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
        remainder = [joined(run.remainder for run in runs)] if self.frozen.trainable else []
        change = torch.stack([run.change for run in runs]).sum(0)
        return [joined(run.codes.codes for run in runs), scales, *remainder], change

    def _run(self, parts: list[Matrix], device: torch.device, rounding: str) -> Run:
        first, remainder = parts[0], None
        if first.format == self.format:
            codes = first.codes().to(device)
            if self.frozen.trainable:
                saved = first.stored.remainder(first.number)
                remainder = torch.zeros_like(codes.codes, dtype=torch.int8) if saved is None else saved.to(device)
            return Run(codes, remainder, torch.zeros(3, dtype=torch.float64, device=device))
        values = torch.cat([part.values(device) for part in parts], 1)
        if self.frozen.trainable:
            made = TrainableCodes.of(values)
            codes, remainder = Codes(made.codes, made.scales, "e4m3"), made.remainder
        else:
            # Only rceil clips nothing, and so keeps every published code that a tile can hold.
            codes = Codes.of(values, self.frozen.format, "rceil" if first.stored.layout else rounding)
        return Run(codes, remainder, _change(values, codes))

    def reading(self, changes: Changes) -> Reading:
        published = dict.fromkeys(piece.stored.describe() for s in self.sources.values() for piece in s.pieces)
        values = sum(torch.Size(shape).numel() for shape in self.frozen.shapes.values())
        changed, error, norm = (sum(change[n] for _, change in sorted(changes.items())) for n in range(3))
        held = "trainable e4m3" if self.frozen.trainable else self.format or "floats"
        return Reading(" and ".join(published), held, values, int(changed), error, norm)


def plan_for(
    path: str, module: Any, found: dict[str, Source], format: str | None, trainable: bool, spread: bool
) -> Plan | None:
    """None for experts that transformers is to load as floats.

    spread: each rank is to read only its share.
    """
    sources = {name: found[f"{path}.{name}"] for name in projections(module) if f"{path}.{name}" in found}
    quantized = any(piece.stored.layout for source in sources.values() for piece in source.pieces)
    floats = format is None and (trainable or not quantized)
    reason = next(filter(None, (source.obstacle() for source in sources.values())), None)
    theirs = not quantized and not any(source.unstacked for source in sources.values())
    if floats and not spread and (reason or theirs):
        return None
    if reason:
        way = "Load it without layout=" if floats else "Pass trainable=True and no format, then call quantize_experts"
        raise ValueError(f"cannot load {path}: {reason}. {way}")
    if reason := quantizing.obstacle(module, "e4m3" if quantized else format or "e4m3"):
        raise ValueError(f"cannot load {path}: {reason}")
    if format and trainable and (reason := quantizing.training_obstacle(module)):
        raise ValueError(f"cannot load {path} as trainable codes: {reason}")
    if lost := next((name for name in projections(module) if name not in sources), None):
        raise ValueError(f"{path}.{lost} is missing from the checkpoint")

    frozen = quantizing.describe_floats(module, "e4m3")
    frozen = dataclasses.replace(frozen, padded=any(s.is_padded(frozen.shapes[name]) for name, s in sources.items()))
    for name, source in sources.items():
        source.arrange(path, frozen, name)
    if floats:
        return Plan(sources, frozen, None, {})

    in_mxfp4 = all(matrix.format == "e2m1" for source in sources.values() for matrix in source.matrices)
    chosen = ("e2m1" if in_mxfp4 and not trainable else "e4m3") if quantized else format
    if format not in (None, chosen):
        warnings.warn(f"moe_mx: these experts stay in {chosen}; format={format!r} is for floats", stacklevel=5)
    padded = frozen.padded or any(source.splits_a_tile() for source in sources.values())
    scales = {name: source.scales_dtype() for name, source in sources.items()}
    return Plan(
        sources, dataclasses.replace(frozen, format=str(chosen), padded=padded, trainable=trainable), chosen, scales
    )
