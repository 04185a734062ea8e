"""`grouped_mm`: a grouped matrix product whose forward, dgrad and wgrad run in MXFP8."""

import dataclasses

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import DEFAULT, Config, config_or_default, encode, resolve
from moe_mx.formats.sharing import known_exact_in_tiles
from moe_mx.formats.tensor import MXTensor, quantize
from moe_mx.formats.weight import Weight
from moe_mx.functional.projection import project
from moe_mx.kernels.operands import BLOCK, TILE, Region, Tokens


def _shares_exactly(w: MXTensor) -> bool:
    if w.region == "tile":
        return True
    if w.format != "e2m1" or torch.compiler.is_compiling():  # a graph serves any weights of the same shape
        return False
    return resolve(encode(DEFAULT), w.device).tile is Region.TILE and known_exact_in_tiles(w)


def config_for(x: Tensor | MXTensor, w: Tensor | MXTensor, config: Config) -> Config:
    """Makes "auto" strict where sharing could change the values that were given."""
    if config.scales != "auto":
        return config
    changes = (isinstance(x, MXTensor) and x.region == "block") or (isinstance(w, MXTensor) and not _shares_exactly(w))
    return dataclasses.replace(config, scales="strict") if changes else config


def _in_e4m3(x: MXTensor) -> MXTensor:
    return x if x.format == "e4m3" else quantize(x.dequantize(torch.bfloat16), x.dim, region=x.region)


def _tokens(x: Tensor | MXTensor) -> Tokens:
    if isinstance(x, Tensor):
        return Tokens(x)
    x = _in_e4m3(x)
    return Tokens(x.data.view(torch.uint8), x.scales.view(torch.uint8))


def _weight(w: Tensor | MXTensor, bias: Tensor | None, main_grad: Tensor | None) -> Weight:
    """w: [E, K, N]. Floats stay so, and `project` is told."""
    if isinstance(w, Tensor):
        return Weight(w, bias, None if main_grad is None else main_grad.mT)
    w = _in_e4m3(w) if w.length % 2 else w  # packed codes cannot tell an odd length
    codes, scales = w.data.view(torch.uint8).mT, w.scales.view(torch.uint8).mT
    if w.region == "tile" and w.format == "e4m3":
        scales = scales[:, ::TILE, :: TILE // BLOCK]
    return Weight(None, bias, None, codes, scales, w.format)


def _like_values(name: str, x: Tensor | MXTensor, dim: int) -> Tensor:
    """A tensor to check in x's place."""
    if not isinstance(x, MXTensor):
        return x
    if x.dim != dim:
        raise ValueError(f"{name} has blocks along dim {x.dim}, but they must run along K, which is dim {dim}")
    return x.data.new_empty((), dtype=torch.bfloat16).expand(x.shape)


def grouped_mm(
    mat_a: Tensor | MXTensor,
    mat_b: Tensor | MXTensor,
    *,
    offs: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
    main_grad: Tensor | None = None,
) -> Tensor:
    """Multiplies each group of rows by its own matrix, like `torch.nn.functional.grouped_mm`.

    mat_a: [M, K]. mat_b: [E, K, N], in any memory layout. bias: [E, N].
    offs: int32 [E], the end row of each group. Groups may have any size, and rows past `offs[-1]` give zeros.
    main_grad: float32, in mat_b's shape. Backward adds the weight gradient to it and leaves `mat_b.grad` alone.
    Either matrix may be an `MXTensor` with blocks along K, which gets no gradient.

    Returns [M, N] in `out_dtype`: by default autocast's dtype, or the unquantized matrices', or else bfloat16.
    """
    config = config_or_default(config)
    given = mat_a, mat_b
    mat_a, mat_b = _like_values("mat_a", mat_a, -1), _like_values("mat_b", mat_b, -2)
    checks.check_tensor("mat_a", mat_a, {"M": None, "K": None})
    checks.check_tensor("mat_b", mat_b, {"E": None, "K": mat_a.shape[1], "N": None}, device=mat_a.device)
    experts, k, n = mat_b.shape
    checks.check_size("the number of rows in mat_a", mat_a.shape[0], 0, checks.MAX_ROWS)
    checks.check_size("the number of experts in mat_b", experts, 1, checks.MAX_EXPERTS)
    checks.check_size("K of mat_b", k, 0, checks.MAX_WIDTH)
    checks.check_size("N of mat_b", n, 0, checks.MAX_WIDTH)
    checks.check_tensor("offs", offs, {"E": experts}, (torch.int32,), mat_a.device)
    if bias is not None:
        checks.check_tensor("bias", bias, {"E": experts, "N": n}, device=mat_a.device)
    if main_grad is not None:
        checks.check_main_grad(main_grad, {"E": experts, "K": k, "N": n}, mat_a.device)
    a_is_mx, b_is_mx = (isinstance(x, MXTensor) for x in given)
    if b_is_mx and main_grad is not None:
        raise ValueError("main_grad is given, but mat_b is an MXTensor, which gets no gradient")
    others: dict[str, Tensor | None] = {} if a_is_mx or b_is_mx else {"mat_b": mat_b}
    dtype = checks.compute_dtype(mat_b if a_is_mx else mat_a, "mat_a", others)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, checks.FLOATS)
    x, w = given
    floats = None
    if config.wgrad == "high" and mat_b.requires_grad and torch.is_grad_enabled():
        x, floats = (x, x.dequantize(torch.bfloat16)) if isinstance(x, MXTensor) else (x.to(dtype), None)
    weight, config = _weight(w, bias, main_grad), config_for(x, w, config)
    return project(_tokens(x), weight, offs, out_dtype or dtype, config, floats, transposed=not b_is_mx)
