"""How block FP8 and MXFP4 are written down. docs/quantized.md gives both layouts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_mx.formats.codes import Codes
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.shards import Shards
from moe_mx.kernels.operands import BLOCK, TILE, ceil_div

FP8_SCALES = "_scale_inv"
MXFP4_CODES, MXFP4_SCALES = "_blocks", "_scales"
SCHEMES: dict[str, dict[str, Any]] = {
    "e4m3": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [TILE, TILE]},
    "e2m1": {"quant_method": "mxfp4"},
}
E8M0, SCALE_NAN = ("U8", "F8_E8M0"), 255


def check_scheme(source: str, scheme: object) -> None:
    """scheme: the `quantization_config` of a checkpoint."""
    given = scheme if isinstance(scheme, dict) else {"quant_method": scheme}
    known = next((known for known in SCHEMES.values() if known["quant_method"] == given.get("quant_method")), None)
    if known is None:
        raise ValueError(
            f"{source} is quantized with quant_method={given.get('quant_method')!r}, but must be unquantized, in block "
            "FP8 ('fp8') or in MXFP4 ('mxfp4')"
        )
    for name, value in known.items():
        if given.get(name, value) != value:
            raise ValueError(f"{source} is quantized with {name}={given[name]!r}, but only {value!r} can be loaded")


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint: floats, or codes with their scales."""

    shards: Shards
    key: str
    format: str | None = None
    scales_key: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrices that `read` returns."""
        shape = self.shards.headers[self.key].shape
        if self.format == "e2m1":
            return *shape[:2], 2 * torch.Size(shape[2:]).numel()
        return shape if len(shape) == 3 else (1, *shape)

    @property
    def where(self) -> str:
        return f"{self.key} in {self.shards.headers[self.key].path}"

    def _read(self, key: str, experts: slice | None) -> Tensor:
        stacked = len(self.shards.headers[self.key].shape) > 2
        return self.shards.read(key, experts) if stacked else self.shards.read(key)[None]

    def scales(self, experts: slice | None = None) -> Tensor:
        """uint8 e8m0, or float32."""
        scales, header = self._read(self.scales_key, experts), self.shards.headers[self.scales_key]
        if header.dtype == "I32":
            scales = scales.view(torch.float32)
        scales = scales.view(torch.uint8) if header.dtype in E8M0 else scales.float()
        if (~scales.isfinite() if scales.is_floating_point() else scales == SCALE_NAN).any():
            raise ValueError(f"{self.scales_key} in {header.path} is damaged: it holds a scale that is not finite")
        return scales

    def read(self, experts: slice | None = None) -> Tensor | Codes:
        """[E, rows, depth], where a single matrix has E = 1."""
        values = self._read(self.key, experts)
        if self.format is None:
            return values
        return Codes(values.view(torch.uint8).flatten(2), self.scales(experts), self.format)

    def __getitem__(self, _: object) -> Tensor:
        """The floats that an unquantized checkpoint would hold. transformers reads a tensor by `[...]`."""
        if self.format is None:
            return self.shards.read(self.key)
        codes = self.read()
        assert isinstance(codes, Codes)
        if self.format == "e2m1":
            return codes.values(torch.bfloat16).mT.contiguous()  # bfloat16 holds them exactly
        return codes.values().view(self.shards.headers[self.key].shape)


def _with_scales(shards: Shards, key: str, format: str, scales_key: str, dtypes: tuple[str, ...]) -> Stored:
    stored = Stored(shards, key, format, scales_key)
    shape, header = shards.headers[key].shape, shards.headers.get(scales_key)
    if header is None:
        raise ValueError(f"{scales_key} is missing, so the codes of {stored.where} have no scales")
    if len(shape) not in ((2, 3) if format == "e4m3" else (3, 4)):
        raise ValueError(f"{stored.where} has shape {list(shape)}, which is not that of {format} matrices")
    _, rows, depth = stored.shape
    grid = (*shape[:-2], ceil_div(rows, TILE), ceil_div(depth, TILE))
    grid = grid if format == "e4m3" else (*shape[:2], ceil_div(depth, BLOCK))
    if header.shape != grid or header.dtype not in dtypes:
        raise ValueError(
            f"{scales_key} in {header.path} is {header.dtype} {list(header.shape)}, but beside codes of shape "
            f"{list(shape)} it must be {list(grid)}, in {' or '.join(dtypes)}"
        )
    return stored


def stored_tensors(shards: Shards) -> dict[str, Stored]:
    """A checkpoint's tensors, under the names that their floats would have."""
    tensors = {}
    for key, header in shards.headers.items():
        if (own := saved.KEY.fullmatch(key)) and not key.endswith(MXFP4_SCALES):
            if int(own["version"]) != saved.VERSION or own["format"] not in SCHEMES:
                raise ValueError(f"{key} in {header.path} was saved by a newer moe_mx: upgrade to load it")
            tensors[key] = _with_scales(shards, key, own["format"], key + MXFP4_SCALES, ("U8", "I32"))
        elif header.dtype == "F8_E4M3":
            tensors[key] = _with_scales(shards, key, "e4m3", key + FP8_SCALES, ("F32", "BF16", "F16", *E8M0))
        elif header.dtype == "U8" and key.endswith(MXFP4_CODES):
            name = key.removesuffix(MXFP4_CODES)
            tensors[name] = _with_scales(shards, key, "e2m1", name + MXFP4_SCALES, E8M0)
    taken = {key for stored in tensors.values() for key in (stored.key, stored.scales_key)}
    for key in sorted(shards.headers.keys() - taken):
        stored, dtype = Stored(shards, key), shards.headers[key].dtype
        if key.endswith((FP8_SCALES, f"_proj{MXFP4_SCALES}")):
            raise ValueError(f"{stored.where} holds scales, but their codes are missing, or are not e4m3 or MXFP4")
        if dtype.startswith(("F8", "F6", "F4")) or (dtype in ("I8", "U8") and key.endswith("weight")):
            raise ValueError(f"{stored.where} has dtype {dtype}, which is neither block FP8 in e4m3 nor MXFP4")
        tensors[key] = stored
    return tensors


def as_e8m0(scales: Tensor) -> Tensor | None:
    """The scales as bytes, or None unless all are powers of two."""
    if not scales.is_floating_point():
        return scales
    bytes_ = scales.to(torch.float8_e8m0fnu)
    return bytes_.view(torch.uint8) if torch.equal(bytes_.float(), scales) else None
