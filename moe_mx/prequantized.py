"""The forward product of `grouped_mm` when the activations or the weights come as an `MXTensor`."""

import dataclasses

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Config, resolve
from moe_mx.kernels import ops
from moe_mx.kernels.dense_mx import as_operand
from moe_mx.kernels.operands import TILE, Operand, Region, Tokens, max_chunks
from moe_mx.library import define
from moe_mx.tensor import MXTensor, quantize
from moe_mx.weight_cache import quantized_weights


def config_for(x: Tensor | MXTensor, w: Tensor | MXTensor, config: Config) -> Config:
    """Sharing would change values whose scales are not shared already, so "auto" keeps those strict."""
    unshared = (isinstance(x, MXTensor) and x.region == "block") or (isinstance(w, MXTensor) and w.region != "tile")
    return dataclasses.replace(config, scales="strict") if unshared and config.scales == "auto" else config


def values_of(x: MXTensor) -> Tensor:
    """bfloat16 holds every format's values, so this rounds nothing above 2^-133."""
    return x.dequantize(torch.bfloat16)


def parts_of(x: Tensor | MXTensor, region: str | None = None) -> tuple[Tensor, Tensor | None]:
    """Floats and None, or e4m3 codes and scales as uint8, which are shared across `region` if one is given."""
    if isinstance(x, Tensor):
        return x, None
    if x.format != "e4m3" or region not in (None, x.region):
        x = quantize(values_of(x), x.dim, region=region or x.region)
    return x.data.view(torch.uint8), x.scales.view(torch.uint8)


def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    keep_x: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y and, if `keep_x`, the codes and scales of x for wgrad."""
    s = resolve(config, x.device)
    checks.check_offset_values(offs, len(x))
    groups = ops.plan_groups(offs.contiguous(), len(x), s.backend)
    # Codes pass through the quantizer to reach the grouped layout. Under rceil that changes no value.
    tokens, rounding = (Tokens(x), s.rounding) if x_scales is None else (Tokens(x, x_scales.contiguous()), "rceil")
    rowwise, kept = ops.quantize_tokens(tokens, groups, s.row, s.tile if keep_x else None, rounding, s.backend)
    assert rowwise is not None
    weights = quantized_weights(w.mT, s) if w_scales is None else as_operand(w.mT, w_scales.mT, s.tile, s.backend)
    y = x.new_empty((len(x), w.shape[2]), dtype=dtype)
    ops.grouped_gemm(rowwise, weights, groups, None if bias is None else bias.float().contiguous(), y, s.backend)
    kept = kept or Operand.empty(0, x.shape[1], TILE, s.tile, x.device)
    return y, kept.codes, kept.scales


def _forward_fake(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    keep_x: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    chunks = max_chunks(x.shape[0], w.shape[0]) if keep_x else 0
    kept = Operand.empty(chunks, x.shape[1], TILE, Region.BLOCK, x.device)
    return x.new_empty((x.shape[0], w.shape[2]), dtype=dtype), kept.codes, kept.scales


forward_op = define("_prequantized_mm", _forward, _forward_fake)
