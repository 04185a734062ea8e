"""A checkpoint's tensors under the names that their floats would have: codes are matched with their scales."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_mx.formats.codes import Codes
from moe_mx.formats.trainable import REMAINDER
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.layouts import E8M0, FLOATS, FP8, GPT_OSS, INT4, LAYOUTS, MXFP4, OWN, FileLayout
from moe_mx.integrations.checkpoints.schemes import Scheme
from moe_mx.integrations.checkpoints.shards import Shards
from moe_mx.kernels.operands import BLOCK, TILE, ceil_div
from moe_mx.kernels.updates import joined

SCALES = re.compile(r"(_scale_inv|weight_scale|_proj_scales|\.qscale_weight)$")
CODES = re.compile(r"(weight|weight_packed|_proj|_proj_blocks)$")
# Beside a quantized weight, and of no use in training: the scales of activations and of the cache, and its shape.
UNUSED = re.compile(r"[._](activation_scale|input_(global_)?scale|[kvq]_scale|qscale_act|weight_shape)$")


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint: floats, or codes with their scales."""

    shards: Shards
    key: str
    layout: FileLayout | None = None
    scales_key: str = ""
    outer_key: str = ""
    block: tuple[int, int] = (0, 0)  # no larger than a matrix
    remainder_key: str = ""  # of trainable codes that were saved

    @property
    def stacked(self) -> bool:
        return len(self.shards.headers[self.key].shape) > 2

    @property
    def shape(self) -> tuple[int, ...]:
        """[E, rows, depth], where a single matrix has E = 1."""
        shape = self.shards.headers[self.key].shape
        shape = shape if self.stacked else (1, *shape)
        return (*shape[:2], math.prod(shape[2:]) * self.layout.per_item) if self.layout else shape

    @property
    def grid(self) -> tuple[int, int]:
        """The scales of one matrix."""
        return ceil_div(self.shape[1], self.block[0]), ceil_div(self.shape[2], self.block[1])

    @property
    def where(self) -> str:
        return f"{self.key} in {self.shards.headers[self.key].path}"

    @property
    def format(self) -> str | None:
        """That of the `Codes` which hold these very codes, if there are any."""
        if self.layout is None:
            return None
        if self.layout.name == FP8.name:
            in_tiles = all(side % TILE == 0 or count == 1 for side, count in zip(self.block, self.grid, strict=True))
            return "e4m3" if in_tiles else None
        return "e2m1" if self.layout.name == MXFP4.name and self.shape[2] % BLOCK == 0 else None

    def describe(self) -> str:
        if self.layout is None or self.layout.block not in (None, (TILE, TILE)):
            return self.layout.name if self.layout else "floats"
        if self.grid == (1, 1) or self.block == (1, self.shape[2]):
            return f"{self.layout.name} by {'tensor' if self.grid == (1, 1) else 'channel'}"
        if self.block == (1, BLOCK) and self.shards.headers[self.scales_key].dtype in E8M0:
            return f"MX{self.layout.name}"
        return f"{self.layout.name} in blocks of {self.block[0]} x {self.block[1]}"

    def _read(self, key: str, index: int) -> Tensor:
        """The part of a tensor that belongs to one matrix. A single scale may serve a whole stack."""
        apart = self.stacked and math.prod(self.shards.headers[key].shape) > 1
        return self.shards.read(key, slice(index, index + 1)) if apart else self.shards.read(key)[None]

    def _bytes(self, index: int) -> Tensor:
        return self._read(self.key, index).view(torch.uint8).flatten(2)

    def _scales(self, index: int) -> Tensor:
        """float32 [1, *grid]."""
        assert self.layout is not None
        scales, header = self._read(self.scales_key, index), self.shards.headers[self.scales_key]
        meant = {"I32": torch.float32, "U8": torch.float8_e8m0fnu}.get(header.dtype, scales.dtype)
        scales = scales.view(meant).float().reshape(1, *self.grid)
        if self.outer_key:
            scales = self.layout.apply_outer(scales, self._read(self.outer_key, index).float().reshape(()))
        if not scales.isfinite().all():
            keys = " or ".join(filter(None, (self.scales_key, self.outer_key)))
            raise ValueError(f"{keys} in {header.path} is damaged: it gives a scale that is not finite")
        return scales

    def _spread(self, scales: Tensor, height: int, width: int) -> Tensor:
        """One scale for each region of height x width, which must lie within a block."""
        rows = torch.arange(0, self.shape[1], height, device=scales.device) // self.block[0]
        columns = torch.arange(0, self.shape[2], width, device=scales.device) // self.block[1]
        return scales.index_select(1, rows).index_select(2, columns)

    def scales(self, index: int) -> Tensor:
        """float32, for the codes of `format`."""
        return self._spread(self._scales(index), TILE, TILE) if self.format == "e4m3" else self._scales(index)

    def codes(self, index: int) -> Codes:
        assert self.format is not None
        return Codes(self._bytes(index), self.scales(index), self.format)

    def remainder(self, index: int) -> Tensor | None:
        return self._read(self.remainder_key, index) if self.remainder_key else None

    def values(self, index: int, device: torch.device) -> Tensor:
        """[1, rows, depth]: float32, or 16-bit floats as they are stored."""
        if self.layout is None:
            floats = self._read(self.key, index).to(device)
            return floats.float() if floats.dtype == torch.float64 else floats
        codes, remainder = self._bytes(index).to(device), self.remainder(index)
        unscaled = self.layout.decode(codes) if remainder is None else joined(codes, remainder.to(device))
        return unscaled * self._spread(self._scales(index).to(device), 1, 1)

    def __getitem__(self, _: object) -> Tensor:
        """The floats that an unquantized checkpoint would hold. transformers reads a tensor by `[...]`."""
        if self.layout is None:
            return self.shards.read(self.key)
        matrices = [self.values(index, torch.device("cpu")) for index in range(self.shape[0])]
        return torch.cat(matrices) if self.stacked else matrices[0][0]


def _scale_keys(name: str) -> Iterator[str]:
    """Every spelling means a scale to multiply by."""
    yield from (name + suffix for suffix in ("_scale_inv", "_scale", "_scales"))
    if name.endswith(".weight"):
        yield from (name.removesuffix("weight") + leaf for leaf in ("scale", "qscale_weight"))


def _shapes_of_scales(stored: Stored) -> list[tuple[int, ...]]:
    """The ways to write down the grid."""
    (rows, columns), stack = stored.grid, stored.shape[:1] * stored.stacked
    shapes = [(*stack, rows, columns), (*stack, rows, 1, columns, 1)]
    if stored.grid == (1, 1):
        return [*shapes, stack, (*stack, 1), (), (1,)]
    return shapes + [(rows,)] * (rows == stored.shape[1] and columns == 1 and not stored.stacked)


def _with_scales(shards: Shards, key: str, name: str, layouts: list[FileLayout], scheme: Scheme) -> Stored:
    """layouts: those that fit the codes. Their scales tell them apart."""
    where, shape = Stored(shards, key).where, shards.headers[key].shape
    found = [scales_key for scales_key in _scale_keys(name) if scales_key in shards.headers]
    if not found:
        raise ValueError(f"{name}_scale_inv is missing in every spelling, so the codes of {where} have no scales")
    if len(found) > 1:
        raise ValueError(f"{where} has both {found[0]} and {found[1]}, but must have one set of scales")
    header = shards.headers[found[0]]
    layout = next((layout for layout in layouts if header.dtype in layout.scale_dtypes), None)
    if layout is None or len(shape) not in ((3, 4) if layout is GPT_OSS else (2, 3)) or not all(shape):
        raise ValueError(
            f"{where} is {shards.headers[key].dtype} {list(shape)} with scales in {header.dtype}, which is no layout "
            "that can be loaded: docs/quantized.md lists those"
        )
    experts, rows, depth = Stored(shards, key, layout).shape
    outer = name + layout.outer if layout.outer else ""
    if outer and not (
        (given := shards.headers.get(outer)) and given.dtype in FLOATS and given.shape in ((), (1,), (experts,))
    ):
        raise ValueError(f"{where} is {layout.name}, so {outer} must be there, and be one float for each matrix")

    blocks = [layout.block] if layout.block else sorted(scheme.possible_blocks(rows, depth, header.dtype in E8M0))
    options = [Stored(shards, key, layout, found[0], outer, block) for block in blocks]
    fitting = [stored for stored in options if header.shape in _shapes_of_scales(stored)]
    if len(fitting) != 1:
        grids = " or ".join(str(list(_shapes_of_scales(stored)[0])) for stored in reversed(options))
        rule = "config.json declares several blocks that fit" if fitting else f"it must be {grids}"
        raise ValueError(
            f"{found[0]} in {header.path} has shape {list(header.shape)}, but beside codes of shape {list(shape)} "
            + rule
        )
    if layout is not OWN["e4m3"] or (remainder := shards.headers.get(key + REMAINDER)) is None:
        return fitting[0]
    if (remainder.dtype, remainder.shape) != ("I8", shape):
        raise ValueError(f"{key}{REMAINDER} in {remainder.path} is damaged: it must be I8 {list(shape)}, as its codes")
    return replace(fitting[0], remainder_key=key + REMAINDER)


def _layouts_of(key: str, dtype: str, scheme: Scheme) -> list[FileLayout]:
    if own := saved.KEY.fullmatch(key):
        if int(own["version"]) != saved.VERSION or own["format"] not in OWN:
            raise ValueError(f"{key} in {scheme.source} was saved by a newer moe_mx: upgrade to load it")
        return [OWN[own["format"]]] if CODES.search(key) else []
    if SCALES.search(key) or not (CODES.search(key) or dtype in FP8.dtypes):
        return []
    suffix = max((layout.suffix for layout in LAYOUTS if key.endswith(layout.suffix)), key=len)
    possible = (layout for layout in LAYOUTS if layout is not INT4 or scheme.int4)
    return [layout for layout in possible if layout.suffix == suffix and dtype in layout.dtypes]


def stored_tensors(shards: Shards, scheme: Scheme) -> dict[str, Stored]:
    tensors = {}
    for key, header in shards.headers.items():
        if layouts := _layouts_of(key, header.dtype, scheme):
            name = key.removesuffix(layouts[0].suffix)
            if name != key and name in shards.headers:
                raise ValueError(f"{scheme.source} has both {name} and {key}, but must have one of them")
            tensors[name] = _with_scales(shards, key, name, layouts, scheme)
    taken = {key for x in tensors.values() for key in (x.key, x.scales_key, x.outer_key, x.remainder_key)}
    stems = {name.removesuffix(".weight") for name in tensors}
    for key in sorted(shards.headers.keys() - taken):
        stored, dtype = Stored(shards, key), shards.headers[key].dtype
        if dtype.startswith(("F8", "F6_", "F4")) and not SCALES.search(key):
            raise ValueError(
                f"{stored.where} has dtype {dtype}, but eight-bit floats must be e4m3, beside their scales"
            )
        if dtype[0] in "IU" and CODES.search(key):
            raise ValueError(f"{stored.where} has dtype {dtype}, in no layout that config.json declares")
        if not (UNUSED.search(key) and UNUSED.sub("", key) in stems):
            tensors[key] = stored
    for key, stored in tensors.items():
        # Many models have a parameter named `scale`, but not beside a matrix.
        beside = shards.headers.get(key.removesuffix("scale") + "weight") if key.endswith(".scale") else None
        if SCALES.search(key) or (beside and len(beside.shape) == len(shards.headers[key].shape) == 2):
            raise ValueError(f"{stored.where} holds scales, but their codes are missing, or have been cast to floats")
    return tensors
