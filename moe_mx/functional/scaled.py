"""`scaled_mm`: one dense product for MX tensors, scaled FP8 and plain floats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import BACKENDS
from moe_mx.formats.tensor import REGIONS, MXTensor
from moe_mx.kernels import ops
from moe_mx.kernels.matrices import Matrix
from moe_mx.kernels.operands import BLOCK, ceil_div
from moe_mx.library import define

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FORMAT_OF = {**ops.FORMAT_OF, torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.uint8: "e2m1"}


def _multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: Tensor | None,
    bias: Tensor | None,
    depth: int,
    block: Sequence[int] | None,
    regions: str,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """a: [M, K] and b: [N, K]. `block` is b's; a's is one row of it."""
    if not (len(a) and len(b)):
        return a.new_empty((len(a), len(b)), dtype=dtype)
    a_block, b_block = ((1, block[1]), (block[0], block[1])) if block else (None, None)
    a_region, b_region = (REGIONS[name] for name in regions.split(","))
    left = Matrix(a, FORMAT_OF[a.dtype], depth, scale_a, a_block, a_region)
    right = Matrix(b, FORMAT_OF[b.dtype], depth, scale_b, b_block, b_region)
    return ops.scaled_mm(left, right, alpha, bias, dtype, backend)


def _multiply_fake(a: Tensor, b: Tensor, *rest: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=rest[-2])


multiply_op = define("_scaled_mm", _multiply, _multiply_fake)


def _check_mx(name: str, x: object, dim: int, device: torch.device) -> MXTensor:
    if not isinstance(x, MXTensor):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be an MXTensor like the other operand")
    if x.data.ndim != 2 or x.dim != dim:
        raise ValueError(
            f"{name} has shape {list(x.shape)} and blocks along dim {x.dim}, but must be a matrix with blocks along K, "
            f"which is dim {dim}" + ("; see b_layout" if name == "b" else "")
        )
    checks.check_tensor(name, x.data, None, (x.data.dtype,), device)
    return x


def _check_block(block: Sequence[int]) -> None:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block is {block!r}, but must be a pair (block_n, block_k)")
    for name, side in zip(("block_n", "block_k"), block, strict=True):
        checks.check_size(name, side, 1, checks.MAX_WIDTH)


def scaled_mm(
    a: Tensor | MXTensor,
    b: Tensor | MXTensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    *,
    b_layout: str = "KN",
    block: tuple[int, int] = (128, 128),
    alpha: float | Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """alpha * (a @ b) + bias, summed in float32. It has no gradient.

    a: [M, K]. b: [K, N], or [N, K] with b_layout="NK". Any strides. They are one of:
    - two `MXTensor`s of any formats, with blocks along K;
    - FP8 with one float32 scale each;
    - FP8 with float32 scales for each `block` (block_n, block_k), whose edges may be ragged:
      scale_a is [M, K / block_k], and scale_b is [K / block_k, N / block_n], or its transpose with b_layout="NK";
    - bfloat16, float16 or float32, with no scales.

    alpha: a number, or a float32 tensor of one value. bias: [N].
    Returns [M, N] in `out_dtype`: by default a's dtype if it is a plain float, and bfloat16 otherwise.
    """
    checks.check_choice("b_layout", b_layout, ("KN", "NK"))
    checks.check_choice("backend", backend, BACKENDS)
    _check_block(block)
    if not isinstance(a, MXTensor):
        checks.check_tensor("a", a, {"M": None, "K": None}, (*checks.FLOATS, *FP8))
    device, kn = a.device, b_layout == "KN"
    is_fp8 = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype in FP8
    sides: tuple[int, int] | None = None
    if isinstance(a, MXTensor) or isinstance(b, MXTensor):
        a, b = _check_mx("a", a, -1, device), _check_mx("b", b, -2 if kn else -1, device)
    else:
        checks.check_tensor("b", b, dict.fromkeys(b_layout), FP8 if is_fp8 else (a.dtype,), device)
    (m, k), (n, b_depth) = a.shape, (b.mT if kn else b).shape
    if b_depth != k:
        raise ValueError(f"b has shape {list(b.shape)}, but a has K={k} and b_layout is {b_layout!r}")
    checks.check_size("M of a", m, 0, checks.MAX_ROWS)
    checks.check_size("K of b", k, 0, checks.MAX_ROWS)
    checks.check_size("N of b", n, 0, checks.MAX_ROWS)

    if not is_fp8 and (scale_a is not None or scale_b is not None):
        raise ValueError("scale_a and scale_b are for FP8 tensors, but a is a plain float or an MXTensor")
    if is_fp8:
        checks.check_tensor("scale_a", scale_a, None, (torch.float32,), device)
        checks.check_tensor("scale_b", scale_b, None, (torch.float32,), device)
        assert scale_a is not None and scale_b is not None
        if scale_a.numel() == 1 and scale_b.numel() == 1:
            scale_a, scale_b = scale_a.reshape(1, 1), scale_b.reshape(1, 1)
        else:
            sides, counts = block, {"N": ceil_div(n, block[0]), "K": ceil_div(k, block[1])}
            checks.check_tensor("scale_a", scale_a, {"M": m, "blocks of K": counts["K"]})
            checks.check_tensor("scale_b", scale_b, {f"blocks of {axis}": counts[axis] for axis in b_layout})
    regions = "block,block"
    if isinstance(a, MXTensor) and isinstance(b, MXTensor):
        sides, regions = (1, BLOCK), f"{a.region},{b.region}"
        scale_a, scale_b = a.scales.view(torch.uint8), b.scales.view(torch.uint8)
        a, b = a.data, b.data
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    if kn:
        b, scale_b = b.T, None if scale_b is None else scale_b.T

    if isinstance(alpha, int | float):
        alpha = torch.full((), alpha, dtype=torch.float32, device=device)
    if alpha is not None:
        checks.check_tensor("alpha", alpha, None, (torch.float32,), device)
        checks.check_size("the number of values in alpha", alpha.numel(), 1, 1)
        alpha = alpha.reshape(())
    if bias is not None:
        checks.check_tensor("bias", bias, {"N": n}, device=device)
    dtype = out_dtype or (a.dtype if scale_a is None else torch.bfloat16)
    checks.check_dtype("out_dtype", dtype, checks.FLOATS)
    inputs = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "alpha": alpha, "bias": bias}
    for name, x in inputs.items():
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but scaled_mm has none: detach it, or train with moe_mx.linear")
    return multiply_op(*inputs.values(), k, sides, regions, dtype, backend)
