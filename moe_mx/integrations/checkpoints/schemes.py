"""Reads what a checkpoint says of its own quantization, and refuses what `layouts.py` would misread.

The tensors tell their layout themselves. Only the sizes of blocks and the width of packed integers come from here.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from moe_mx.kernels.operands import BLOCK, TILE

Settings = dict[str, Any]
MODELOPT_ALGORITHMS = (
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "MXFP8", "MIXED_PRECISION"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES"),
)
COMPRESSED_FORMATS = (
    *("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
    *("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)


@dataclass
class Scheme:
    source: str
    blocks: set[tuple[int, int]] = field(default_factory=set)  # rows x depth under one scale
    int4: bool = False

    def add(self, settings: object) -> None:
        """settings: a `quantization_config`, or the `quantization` of ModelOpt's hf_quant_config.json."""
        given = settings if isinstance(settings, dict) else {"quant_method": settings}
        method = given.get("quant_method") or ("modelopt" if "quant_algo" in given else None)
        self._check("quant_method", method, tuple(METHODS))
        try:
            METHODS[str(method).lower()](self, given)
        except (AttributeError, TypeError) as error:
            raise ValueError(f"the quantization_config of {self.source} is not one of {method}: {error}") from None

    def _check(self, name: str, value: object, known: Collection[str]) -> None:
        if str(value).lower() not in map(str.lower, known):
            self._refuse(name, value, f"one of {', '.join(known)}")

    def _refuse(self, name: str, value: object, wanted: str) -> None:
        raise ValueError(
            f"{self.source} is quantized with {name}={value!r}, but that must be {wanted}. Load another release of "
            "the model, or expand this one to floats with the library that wrote it"
        )

    def _add_block(self, name: str, block: Any) -> None:
        if block is None:
            return
        if not isinstance(block, list | tuple) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            self._refuse(name, block, "a block of two positive sizes")
        self.blocks.add((block[0], block[1]))

    def _native(self, settings: Settings) -> None:
        """`fmt` has many spellings and is not read: the tensors have a dtype. ModelOpt may redo the experts alone."""
        self._add_block("weight_block_size", settings.get("weight_block_size"))
        for part in (settings, *(settings.get("quantized_layers") or {}).values()):
            for name in ("quant_algo", "moe_quant_algo"):
                if part.get(name) is not None:
                    self._check(name, part[name], MODELOPT_ALGORITHMS)

    def _compressed_tensors(self, settings: Settings) -> None:
        if settings.get("transform_config"):
            self._refuse("transform_config", "rotations", "empty")
        self._check("sparsity_config.format", (settings.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
        groups = list((settings.get("config_groups") or {}).values())
        for part in (settings, *groups):
            self._check("format", part.get("format") or "dense", COMPRESSED_FORMATS)
        for weights in filter(None, (group.get("weights") for group in groups)):
            element = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            self._check("weights", element, ("float8", "float4", "int4"))
            if not weights.get("symmetric", True):
                self._refuse("symmetric", False, "True")
            self.int4 |= element == "int4"
            self._add_block("block_structure", weights.get("block_structure"))
            if (weights.get("group_size") or 0) > 0:
                self._add_block("group_size", [1, weights["group_size"]])

    def possible_blocks(self, rows: int, depth: int, e8m0: bool) -> set[tuple[int, int]]:
        """No larger than the matrix. The whole of it, a row and the block of MX need not be declared."""
        blocks = {(rows, depth), (1, depth), *(self.blocks or [(TILE, TILE)]), *[(1, BLOCK)] * e8m0}
        return {(min(height, rows), min(width, depth)) for height, width in blocks}


METHODS: dict[str, Callable[[Scheme, Settings], None]] = {
    **dict.fromkeys(("fp8", "mxfp8", "mxfp4", "modelopt"), Scheme._native),
    "compressed-tensors": Scheme._compressed_tensors,
}
