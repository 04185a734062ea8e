"""Which tensors of a checkpoint make up each projection of the experts, and reading them into its codes."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moe_mx.formats.codes import Codes, batches
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.layouts import Stored, as_e8m0
from moe_mx.kernels.operands import TILE, ceil_div
from moe_mx.nn.frozen import Frozen

# What transformers may do to a checkpoint's tensors to make a projection, with the arguments that are followed here.
FOLLOWED = {"MergeModulelist": {"dim": 0}, "Concatenate": {"dim": 1}, "Transpose": {"dim0": 1, "dim1": 2}}


class Piece(NamedTuple):
    """Some experts' gate, up or whole projection."""

    stored: Stored
    first: int  # expert
    part: int


@dataclass
class Source:
    """The pieces of one projection."""

    pieces: list[Piece]
    converter: Any = None  # the `WeightConverter` that transformers would apply to them
    own: bool = False  # they were saved as a quantized module holds them

    @property
    def parts(self) -> int:
        return len(self.converter.source_patterns) if self.converter else 1

    @property
    def formats(self) -> set[str | None]:
        return {piece.stored.format for piece in self.pieces}

    def _operations(self) -> dict[str, Any]:
        return {type(step).__name__: step for step in self.converter.operations} if self.converter else {}

    def obstacle(self) -> str | None:
        for name, step in self._operations().items():
            if name not in FOLLOWED or any(getattr(step, key) != value for key, value in FOLLOWED[name].items()):
                return f"transformers rearranges its tensors by {name}, which their tiles of codes cannot follow"
        return None

    def _transposed(self, frozen: Frozen, name: str) -> bool:
        """Whether the pieces are [E, in, out]."""
        if self.own or self.formats == {"e2m1"}:
            return False
        step, (experts, rows, depth) = self._operations().get("Transpose"), frozen.shapes[name]
        as_in_module = (experts, depth, rows) if frozen.transposed else (experts, rows, depth)
        flipped = step is not None and not (step.check_dims and self.pieces[0].stored.shape == as_in_module)
        return frozen.transposed != flipped

    def needs_padding(self, shape: tuple[int, ...]) -> bool:
        if self.own:
            return self.pieces[0].stored.shape != shape
        return self.formats == {"e4m3"} and self.parts == 2 and shape[1] // 2 % TILE > 0

    def scales_dtype(self) -> torch.dtype:
        """Powers of two become bytes, which every kernel takes."""
        if self.formats != {"e4m3"} or all(as_e8m0(piece.stored.scales()) is not None for piece in self.pieces):
            return torch.uint8
        return torch.float32

    def check(self, path: str, frozen: Frozen, name: str) -> None:
        experts, rows, depth = frozen.stored_shape(name) if self.own else frozen.shapes[name]
        shape = (depth, rows // self.parts) if self._transposed(frozen, name) else (rows // self.parts, depth)
        missing = {(expert, part) for expert in range(experts) for part in range(self.parts)}
        for stored, first, part in self.pieces:
            held = {(first + offset, part) for offset in range(min(stored.shape[0], experts + 1))}
            if stored.shape[1:] != shape or not held <= missing:
                raise ValueError(
                    f"{stored.where} has shape {list(stored.shards.headers[stored.key].shape)}, which does not fit "
                    f"config.json: that gives {path} {experts} experts, with {shape[0]} x {shape[1]} values each here"
                )
            missing -= held
        if missing:
            expert, part = min(missing)
            like = self.converter.source_patterns[part] if self.converter else self.pieces[0].stored.key
            raise ValueError(f"expert {expert} of {path}.{name} is missing from the checkpoint: no tensor like {like}")

    def fill(self, target: Codes, frozen: Frozen, name: str, rounding: str) -> None:
        """Reads a few experts at a time, and quantizes them on the target's device if they are floats."""
        transposed = self._transposed(frozen, name)
        runs: dict[int, list[Stored]] = defaultdict(list)
        for piece in sorted(self.pieces, key=lambda piece: piece.part):
            runs[piece.first].append(piece.stored)
        for first, parts in runs.items():
            for experts in batches(parts[0].shape):
                into = target.part(slice(first + experts.start, first + experts.stop))
                read = [stored.read(experts) for stored in parts]
                if floats := [w.to(into.codes.device) for w in read if isinstance(w, Tensor)]:
                    w = torch.cat([w.mT if transposed else w for w in floats], 1)
                    read = [Codes.of(w, target.format, rounding)]
                elif transposed:
                    read = [Codes(c.codes.mT, c.scales.mT, c.format) for c in read if isinstance(c, Codes)]
                if frozen.padded:
                    into.codes.zero_()
                for part, codes in enumerate(read):
                    assert isinstance(codes, Codes)
                    _place(codes, into, part)


def _place(codes: Codes, into: Codes, part: int) -> None:
    """The second part begins at the first whole tile after the first."""
    _, rows, size = codes.codes.shape
    tiles = part * ceil_div(rows, TILE)
    into.codes[:, tiles * TILE : tiles * TILE + rows, :size] = codes.codes
    scales = codes.float_scales() if into.scales.is_floating_point() else as_e8m0(codes.scales)
    assert scales is not None
    into.scales[:, tiles : tiles + scales.shape[1]] = scales


def sources_of(model: Any, tensors: dict[str, Stored], wanted: set[str], key_mapping: Any) -> dict[str, Source]:
    """The source of each wanted parameter that the checkpoint has, by transformers' own rules for its names."""
    mapping, state = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, Source] = {}
    for key, stored in tensors.items():
        own = saved.KEY.fullmatch(key)
        name, rules = (f"{own['module']}.{own['name']}", []) if own else (key, converters)
        target, pattern = rename_source_key(name, renamings, rules, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in wanted:
            converter = by_pattern.get(pattern)
            numbers = re.findall(r"\.(\d+)\.", key) if pattern and "*" in pattern else [0]
            piece = Piece(stored, int(numbers[-1]), converter.source_patterns.index(pattern) if converter else 0)
            sources.setdefault(target, Source([], converter, own is not None)).pieces.append(piece)
    return sources
