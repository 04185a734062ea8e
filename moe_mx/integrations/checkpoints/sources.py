"""Which tensors of a checkpoint make up each projection of the experts, and reading one expert from them."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moe_mx.formats.codes import Codes
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.layouts import GPT_OSS
from moe_mx.integrations.checkpoints.tensors import UNUSED, Stored
from moe_mx.kernels.operands import TILE
from moe_mx.nn.frozen import Frozen

# What transformers may do to a checkpoint's tensors to make a projection, with the arguments that are followed here.
FOLLOWED = {
    "MergeModulelist": {"dim": 0},
    "Concatenate": {"dim": 1},
    "Transpose": {"dim0": 1, "dim1": 2},
    "Interleave": {"dim": 1, "inverse": False},
}
# Quantizing tools give each expert layers of its own, [out, in], even where the family's files stack them.
UNSTACKED = re.compile(r"(?P<module>.+)\.(?P<expert>\d+)\.(?P<part>gate|up|down)_proj\.weight")


class Piece(NamedTuple):
    """Some experts' gate, up or whole projection."""

    stored: Stored
    first: int  # expert
    part: int


class Matrix(NamedTuple):
    """One expert's gate, up or whole projection, read as [1, out, in]."""

    stored: Stored
    number: int  # in its stack
    transposed: bool
    interleaved: bool  # its rows are of gate and up in turns, where the model has all of gate first

    @property
    def format(self) -> str | None:
        """That of `codes`, if codes can follow what is done to the values."""
        followed = not self.interleaved if self.stored.format == "e4m3" else not self.transposed
        return self.stored.format if followed else None

    def _arranged(self, x: Tensor) -> Tensor:
        x = torch.cat([x[:, ::2], x[:, 1::2]], 1) if self.interleaved else x
        return x.mT if self.transposed else x

    def codes(self) -> Codes:
        """With float32 scales."""
        codes, scales, format = self.stored.codes(self.number)
        return Codes(self._arranged(codes), self._arranged(scales), format)

    def values(self, device: torch.device) -> Tensor:
        return self._arranged(self.stored.values(self.number, device))


@dataclass
class Source:
    """The pieces of one projection."""

    pieces: list[Piece]
    parts: int  # 2 if gate and up are apart
    converter: Any = None  # the `WeightConverter` that transformers would apply to them
    own: bool = False  # they were saved as a quantized module holds them
    unstacked: bool = False  # they have names that transformers does not know for this family
    experts: list[list[Matrix]] = field(default_factory=list)  # the parts of each, once `arrange` has run

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for parts in self.experts for matrix in parts]

    def _operations(self) -> dict[str, Any]:
        return {type(step).__name__: step for step in self.converter.operations} if self.converter else {}

    def obstacle(self) -> str | None:
        steps = self._operations()
        for name, step in steps.items():
            known = name in FOLLOWED and all(getattr(step, key) == value for key, value in FOLLOWED[name].items())
            if not known or (name == "Interleave" and len(steps) > 1):
                return f"transformers rearranges its tensors by {name}, which cannot be followed expert by expert"
        return None

    def _transposed(self, frozen: Frozen, name: str) -> bool:
        """Whether the pieces are [E, in, out]."""
        if self.own or self.unstacked or self.pieces[0].stored.layout is GPT_OSS:
            return False
        step, (experts, rows, depth) = self._operations().get("Transpose"), frozen.shapes[name]
        as_in_module = (experts, depth, rows) if frozen.transposed else (experts, rows, depth)
        flipped = step is not None and not (step.check_dims and self.pieces[0].stored.shape == as_in_module)
        return frozen.transposed != flipped

    def is_padded(self, shape: tuple[int, ...]) -> bool:
        return self.own and self.pieces[0].stored.shape != shape

    def splits_a_tile(self) -> bool:
        """Whether gate and up bring their own tiles, and would meet within one."""
        return self.parts == 2 and any(m.format == "e4m3" and m.stored.shape[1] % TILE for m in self.matrices)

    def scales_dtype(self) -> torch.dtype:
        """Powers of two become bytes, which every kernel takes."""
        kept = (matrix.stored.scales(matrix.number) for matrix in self.matrices if matrix.format == "e4m3")
        powers = all(torch.equal(scales.to(torch.float8_e8m0fnu).float(), scales) for scales in kept)
        return torch.uint8 if powers else torch.float32

    def arrange(self, path: str, frozen: Frozen, name: str) -> None:
        """Sorts the pieces by expert, and checks that they are all there."""
        experts, rows, depth = frozen.stored_shape(name) if self.own else frozen.shapes[name]
        transposed, interleaved = self._transposed(frozen, name), "Interleave" in self._operations()
        shape = (depth, rows // self.parts) if transposed else (rows // self.parts, depth)
        found: dict[tuple[int, int], Matrix] = {}
        for stored, first, part in self.pieces:
            held = [(first + number, part) for number in range(min(stored.shape[0], experts + 1))]
            if stored.shape[1:] != shape or any(place in found or place[0] >= experts for place in held):
                raise ValueError(
                    f"{stored.where} has shape {list(stored.shards.headers[stored.key].shape)}, which does not fit "
                    f"config.json: that gives {path} {experts} experts, with {shape[0]} x {shape[1]} values each here"
                )
            found |= {place: Matrix(stored, number, transposed, interleaved) for number, place in enumerate(held)}
        if missing := {(expert, part) for expert in range(experts) for part in range(self.parts)} - found.keys():
            expert, part = min(missing)
            like = self.converter.source_patterns[part] if self.converter else self.pieces[0].stored.key
            raise ValueError(f"expert {expert} of {path}.{name} is missing from the checkpoint: no tensor like {like}")
        self.experts = [[found[expert, part] for part in range(self.parts)] for expert in range(experts)]


def sources_of(model: Any, tensors: dict[str, Stored], wanted: set[str], key_mapping: Any) -> dict[str, Source]:
    """The source of each wanted parameter that the checkpoint has, by transformers' own rules for its names."""
    mapping, state = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, Source] = {}
    unknown = set()

    def unstacked(key: str, stored: Stored) -> bool:
        if (match := UNSTACKED.fullmatch(key)) is None:
            return False
        down, _ = rename_source_key(f"{match['module']}.down_proj", renamings, [], model.base_model_prefix, state)
        path = down.removesuffix(".down_proj")
        if down not in wanted or not getattr(model.get_submodule(path), "is_concatenated", True):
            return False
        gated = match["part"] != "down" and f"{path}.gate_up_proj" in wanted
        source = Source([], 1 + gated, unstacked=True)
        source = sources.setdefault(f"{path}.{'gate_up' if gated else match['part']}_proj", source)
        source.pieces.append(Piece(stored, int(match["expert"]), int(gated and match["part"] == "up")))
        return True

    for key, stored in tensors.items():
        own = saved.KEY.fullmatch(key)
        name, rules = (f"{own['module']}.{own['name']}", []) if own else (key, converters)
        target, pattern = rename_source_key(name, renamings, rules, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target not in state and not unstacked(key, stored):
            unknown.add(key)
        elif target in wanted:
            converter = by_pattern.get(pattern)
            numbers = re.findall(r"\.(\d+)\.", key) if pattern and "*" in pattern else [0]
            piece = Piece(stored, int(numbers[-1]), converter.source_patterns.index(pattern) if converter else 0)
            parts = len(converter.source_patterns) if converter else 1
            sources.setdefault(target, Source([], parts, converter, own is not None)).pieces.append(piece)
    _refuse_strangers(tensors, unknown)
    return sources


def _refuse_strangers(tensors: dict[str, Stored], unknown: set[str]) -> None:
    """A tensor beside codes that the model has no place for, such as a zero point, may change what they mean."""
    quantized = {key.rpartition(".")[0]: x for key, x in tensors.items() if x.layout and key not in unknown}
    for key in sorted(unknown):
        if (codes := quantized.get(key.rpartition(".")[0])) and not UNUSED.search(key):
            raise ValueError(
                f"{tensors[key].where} is no part of {codes.describe()} or of the model, and {codes.key} might be "
                "misread without it. Expand the checkpoint to floats with the library that wrote it"
            )
