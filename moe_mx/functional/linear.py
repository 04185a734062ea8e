"""A dense product in MXFP8: a grouped one with one group."""

import math

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Config, config_or_default
from moe_mx.formats.weight import Weight
from moe_mx.functional.projection import project
from moe_mx.kernels.operands import Tokens


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, config: Config | None = None) -> Tensor:
    """`torch.nn.functional.linear` with its forward, dgrad and wgrad in MXFP8.

    input: [..., in]; weight: [out, in]; bias: [out]. Returns [..., out] in input's dtype or autocast's.
    """
    config = config_or_default(config)
    checks.check_tensor("weight", weight, {"out": None, "in": None})
    checks.check_tensor("input", input, None, device=weight.device)
    out_features, in_features = weight.shape
    if input.ndim == 0 or input.shape[-1] != in_features:
        raise ValueError(f"input has shape {list(input.shape)}, but must be [..., {in_features}]")
    if bias is not None:
        checks.check_tensor("bias", bias, {"out": out_features}, device=weight.device)
    rows, dtype = math.prod(input.shape[:-1]), checks.compute_dtype(input, "input", {"weight": weight})
    checks.check_size("the number of rows in input", rows, 0, checks.MAX_ROWS)
    checks.check_size("the larger side of weight", max(out_features, in_features), 0, checks.MAX_WIDTH)
    x = input if input.ndim == 2 else input.reshape(rows, in_features)
    offs = torch.full((1,), rows, dtype=torch.int32, device=input.device)
    w = Weight(weight[None], None if bias is None else bias[None])
    y = project(Tokens(x.to(dtype) if config.wgrad == "high" else x), w, offs, dtype, config)
    return y if input.ndim == 2 else y.view(*input.shape[:-1], out_features)
