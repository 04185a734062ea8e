"""How quantized weights are written down. A new layout is an entry of `LAYOUTS`, and its name in `schemes.py`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_mx.formats.codes import Codes
from moe_mx.kernels.operands import BLOCK, TILE, ceil_div

# Dtypes, as safetensors names them. Scales of uint8 are e8m0.
E8M0, FLOATS, BYTES = ("U8", "F8_E8M0"), ("F32", "BF16", "F16"), ("U8", "I8")


def _e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _e2m1(codes: Tensor) -> Tensor:
    experts, rows, size = codes.shape
    return Codes(codes, codes.new_full((experts, rows, ceil_div(2 * size, BLOCK)), 127), "e2m1").values()


def _int4(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(2).float() - 8


class FileLayout(NamedTuple):
    """A weight is its codes times a scale for each block. Four-bit codes come two to a byte, low nibble first."""

    name: str
    decode: Callable[[Tensor], Tensor]  # uint8 [E, rows, bytes] -> float32 [E, rows, depth]
    per_item: int  # the codes in one item of the tensor
    suffix: str  # of the codes' tensor, after the name that floats would have
    dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...]
    block: tuple[int, int] | None = None  # None: the tensor, a row, or a block that config.json declares
    outer: str = ""  # the suffix of one more scale, for the whole matrix
    apply_outer: Callable[[Tensor, Tensor], Tensor] = torch.mul


FP8 = FileLayout("FP8", _e4m3, 1, "", ("F8_E4M3",), FLOATS + E8M0)
MXFP4 = FileLayout("MXFP4", _e2m1, 2, "", BYTES, E8M0, (1, BLOCK))
GPT_OSS = MXFP4._replace(suffix="_blocks")  # [E, out, in / 32, 16], however the model holds its floats
NVFP4 = FileLayout("NVFP4", _e2m1, 2, "", BYTES, ("F8_E4M3",), (1, 16), "_scale_2")
INT4 = FileLayout("INT4", _int4, 8, "_packed", ("I32",), FLOATS)
LAYOUTS = (
    FP8,
    MXFP4,
    GPT_OSS,
    MXFP4._replace(suffix="_packed"),
    NVFP4,
    NVFP4._replace(suffix="_packed", outer="_global_scale", apply_outer=torch.div),
    INT4,
)
# What `save_pretrained` writes: a module's own parameters, where int32 holds the bits of float32 scales.
OWN = {"e4m3": FP8._replace(dtypes=("U8",), scale_dtypes=("U8", "I32"), block=(TILE, TILE)), "e2m1": MXFP4}
