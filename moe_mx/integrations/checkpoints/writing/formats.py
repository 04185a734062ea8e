"""The formats of an export: which experts each can hold, how it names their tensors, and what config.json says."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_mx.integrations.checkpoints.writing.experts import Projection
from moe_mx.integrations.checkpoints.writing.naming import PerExpert
from moe_mx.integrations.checkpoints.writing.rounding import Rounded
from moe_mx.kernels.operands import BLOCK, TILE, ceil_div

TITLES = {"bf16": "bfloat16", "e4m3": "block FP8", "mxfp8": "MXFP8", "e2m1": "MXFP4"}
# What follows a weight's name, for its codes and for its scales. vLLM and SGLang both read MXFP8 by this spelling.
SUFFIXES = {"bf16": ("", ""), "e4m3": ("", "_scale_inv"), "mxfp8": ("", "_scale"), "e2m1": ("_packed", "_scale")}


def is_gpt_oss(projection: Projection) -> bool:
    """It has a layout of its own for MXFP4, the only one with a place for biases."""
    return projection.layer.module.config.model_type == "gpt_oss" if projection.has_bias else False


def obstacle(projection: Projection, names: PerExpert | None, format: str, to_files: bool) -> str | None:
    """to_files: transformers must not misread the result either."""
    _, rows, depth = projection.shape
    if format == "bf16":
        return None
    if format != "e4m3" and depth % BLOCK:
        return f"it takes {depth} inputs, which is no multiple of {BLOCK}"
    if format == "e2m1" and is_gpt_oss(projection):
        return None
    if projection.has_bias:
        return f"{TITLES[format]} has no place for the experts' biases"
    if names is None:
        return "its checkpoints rearrange its values in a way that scales cannot follow"
    if format != "e4m3":
        return None
    height = rows // len(names.parts)
    if height < rows and rows > TILE and height % TILE and not (projection.frozen and projection.frozen.padded):
        return (
            f"its intermediate size, {height}, is no multiple of {TILE}, so a tile holds rows of both gate and up "
            "under one scale, and the layout scales those apart"
        )
    if to_files and not names.native:
        return "this family stacks its experts in one tensor, and transformers would dequantize that without its scales"
    if to_files and any(side > TILE and side % TILE for side in (height, depth)):
        return f"its matrices of {height} x {depth} end in partial blocks, which transformers would dequantize wrongly"
    return None


def expert_tensors(
    projection: Projection, names: PerExpert, format: str, experts: slice, rounded: Rounded
) -> Iterator[tuple[str, Tensor]]:
    """Views, unless padding has to be cut off."""
    (values, scales), (_, rows, depth), count = rounded, projection.shape, len(names.parts)
    values = values.view(torch.float8_e4m3fn) if format in ("e4m3", "mxfp8") else values
    height, width = (TILE, TILE) if format == "e4m3" else (1, BLOCK)
    stacks = []
    for part, (start, end) in enumerate(names.parts):
        top, size = part * values.shape[1] // count, rows // count
        part_values = values[:, top : top + size, : depth // 2 if format == "e2m1" else depth]
        stacks.append((start, end + SUFFIXES[format][0], part_values.unbind()))
        if scales is not None:
            grid = scales[:, top // height : top // height + ceil_div(size, height), : ceil_div(depth, width)]
            stacks.append((start, end + SUFFIXES[format][1], grid.unbind()))
    for offset, expert in enumerate(range(experts.start, experts.stop)):
        for start, end, tensors in stacks:
            yield f"{start}{expert}{end}", tensors[offset].contiguous()


def gpt_oss_tensors(key: str, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    return {f"{key}_blocks": codes.unflatten(2, (-1, BLOCK // 2)), f"{key}_scales": scales}


def quantization_config(format: str, gpt_oss: bool, skipped: list[str]) -> dict[str, Any]:
    if gpt_oss:
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    if format == "e2m1":
        weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": BLOCK, "symmetric": True}
        packed = {"format": "mxfp4-pack-quantized"}
        group = {"targets": [r"re:.*\.experts\.\d+\.\w+$"], "weights": weights | {"scale_dtype": "torch.uint8"}}
        groups = {"config_groups": {"group_0": group | packed}, "quantization_status": "compressed"}
        return {"quant_method": "compressed-tensors", **packed, **groups, "ignore": skipped}
    method, block = ("fp8", [TILE, TILE]) if format == "e4m3" else ("mxfp8", [1, BLOCK])
    settings = {"quant_method": method, "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return settings | {"modules_to_not_convert": skipped, "ignored_layers": skipped}  # vLLM reads the second
