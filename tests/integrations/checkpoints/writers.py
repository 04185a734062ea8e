"""Random weights in each published layout, with their values in float64. It shares no code with the library."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.integrations.checkpoints.published import E2M1, read, write


def spread(scales, block, rows, depth):
    return scales.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :depth]


def fp8(block, scales="_scale_inv", dtype=torch.float32, shape=None, **more):
    """A side of the block that is None spans the matrix. Scales of uint8 or float8_e8m0fnu are powers of two."""

    def weight(rows, depth):
        height, width = block[0] or rows, block[1] or depth
        codes, grid = (100 * torch.randn(rows, depth)).clamp(-448, 448), (-(-rows // height), -(-depth // width))
        codes = torch.where(codes.abs() < 1, 0, codes).to(torch.float8_e4m3fn)  # so that a tile holds their range
        if dtype.itemsize == 1:
            exponents = torch.randint(114, 118, grid)
            stored, factors = exponents.byte().view(dtype), (exponents - 127.0).exp2()
        else:
            stored = factors = (3e-4 * (1 + 2 * torch.rand(grid))).to(dtype)
        values = codes.double() * spread(factors, (height, width), rows, depth)
        return {"": codes, scales: stored if shape is None else stored.view(shape)} | more, values

    return weight


def nibbles(rows, depth):
    codes = torch.randint(16, (rows, depth))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def mxfp4(suffix, scales, dtype=torch.uint8, scales_dtype=torch.uint8):
    def weight(rows, depth):
        (packed, values), exponents = nibbles(rows, depth), torch.randint(119, 123, (rows, depth // 32))
        tensors = {suffix: packed.view(dtype), scales: exponents.byte().view(scales_dtype)}
        return tensors, values * spread((exponents - 127.0).exp2(), (1, 32), rows, depth)

    return weight


def nvfp4(modelopt):
    """ModelOpt multiplies by the matrix's own scale, and compressed-tensors divides."""

    def weight(rows, depth):
        (packed, values), scales = nibbles(rows, depth), (40 + 400 * torch.rand(rows, depth // 16))
        scales, outer = scales.to(torch.float8_e4m3fn), 6e-5 * (1 + torch.rand(()))
        values = values * spread(scales, (1, 16), rows, depth)
        if modelopt:
            return {"": packed, "_scale": scales, "_scale_2": outer, ".input_scale": outer}, values * outer.double()
        outer = (1 / outer).view(1)
        tensors = {"_packed": packed, "_scale": scales, "_global_scale": outer, ".input_global_scale": outer}
        return tensors, values / outer.double()

    return weight


def int4(rows, depth):
    codes, scales = torch.randint(-8, 8, (rows, depth)), (0.006 * (1 + torch.rand(rows, depth // 32))).bfloat16()
    words = ((codes + 8).view(rows, -1, 8) << 4 * torch.arange(8)).sum(-1).int()
    tensors = {"_packed": words, "_scale": scales, "_shape": torch.tensor([rows, depth])}
    return tensors, codes * spread(scales, (1, 32), rows, depth)


def native(method="fp8", block=(128, 128), **more):
    return {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block} | more


def compressed(format, bits, kind="float", strategy="group", **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, "dynamic": False} | more
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "format": format}}
    scheme = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}
    return scheme | {"quantization_status": "compressed", "sparsity_config": {}, "transform_config": {}}


class Published(NamedTuple):
    weight: Callable  # (rows, depth) -> tensors by suffix, values. A suffix with a dot replaces ".weight".
    scheme: dict
    name: str  # in the report
    exact: bool = True
    held: str = "e4m3"


E8M0, STATIC = torch.float8_e8m0fnu, {".activation_scale": torch.tensor(0.5)}
LAYOUTS = {
    "block FP8": Published(fp8((128, 128)), native(fmt="float8_e4m3fn"), "FP8 in blocks of 128 x"),
    "block FP8 of DeepSeek-V4": Published(
        fp8((128, 128), ".scale", E8M0), native(scale_fmt="ue8m0"), "FP8 in blocks of 128 x"
    ),
    "block FP8 of compressed-tensors": Published(
        fp8((128, 128), "_scale", torch.bfloat16),
        compressed("float-quantized", 8, strategy="block", block_structure=[128, 128]),
        "FP8 in blocks of 128 x",
    ),
    "small blocks": Published(fp8((32, 32), ".scale", E8M0), native(block=[32, 32]), "FP8 in blocks of 32 x 32"),
    "small blocks of floats": Published(fp8((32, 32)), native(block=[32, 32]), "FP8 in blocks of 32 x 32", False),
    "MXFP8": Published(fp8((1, 32), dtype=torch.uint8), native("mxfp8", [1, 32]), "MXFP8"),
    "MXFP8 of compressed-tensors": Published(
        fp8((1, 32), "_scale", torch.uint8),
        compressed("mxfp8-quantized", 8, group_size=32, scale_dtype="torch.uint8"),
        "MXFP8",
    ),
    "by tensor": Published(
        fp8((None, None), dtype=torch.bfloat16, shape=(), **STATIC),
        native(block=None, activation_scheme="static"),
        "FP8 by tensor",
    ),
    "by tensor of ModelOpt": Published(
        fp8((None, None), "_scale", shape=()), {"quant_method": "modelopt", "quant_algo": "FP8"}, "FP8 by tensor"
    ),
    "by channel": Published(
        fp8((1, None), "_scale", torch.bfloat16),
        compressed("float-quantized", 8, strategy="channel"),
        "FP8 by channel",
        False,
    ),
    "MXFP4 of DeepSeek": Published(
        mxfp4("", ".scale", torch.int8, E8M0), native(scale_fmt="ue8m0", expert_dtype="fp4"), "MXFP4", held="e2m1"
    ),
    "MXFP4 of compressed-tensors": Published(
        mxfp4("_packed", "_scale"),
        compressed("mxfp4-pack-quantized", 4, group_size=32, scale_dtype="torch.uint8"),
        "MXFP4",
        held="e2m1",
    ),
    "INT4": Published(int4, compressed("pack-quantized", 4, "int", group_size=32), "INT4", False),
    "NVFP4 of ModelOpt": Published(nvfp4(True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4", False),
    "NVFP4 of compressed-tensors": Published(
        nvfp4(False), compressed("nvfp4-pack-quantized", 4, strategy="tensor_group", group_size=16), "NVFP4", False
    ),
}


def publish(model, folder, weights, scheme):
    """Writes a model under its family's own names, and beside it in `floats` the same values without quantization.

    weights: for patterns of names, what makes those matrices. The first that matches counts, and None leaves floats.
    """
    for path in (folder, folder / "floats"):
        model.save_pretrained(path)
    tensors = read(folder)
    floats = dict(tensors)
    for key, x in sorted(floats.items()):
        weight = next((weight for pattern, weight in weights.items() if re.search(pattern, key)), None)
        if weight is None or x.ndim < 2:
            continue
        del tensors[key]
        parts, values = zip(*(weight(*x.shape[-2:]) for _ in range(len(x) if x.ndim == 3 else 1)), strict=True)
        floats[key] = torch.stack(values).view(x.shape)
        for suffix in parts[0]:
            name = key.removesuffix(".weight") + suffix if suffix.startswith(".") else key + suffix
            tensors[name] = torch.stack([part[suffix] for part in parts]) if x.ndim == 3 else parts[0][suffix]
    write(folder, tensors, scheme)
    write(folder / "floats", floats)


def published_values(model, folder):
    """The parameters that plain transformers makes of the values that `publish` wrote."""
    plain = type(model).from_pretrained(folder / "floats", dtype=torch.float64)
    return {name: parameter.detach().double() for name, parameter in plain.named_parameters()}
