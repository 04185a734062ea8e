"""Steps that Triton's interpreter gets wrong, written so that they are right both there and on a GPU."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any float as float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 rounded to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, with float32 operands at their full precision."""
    if INTERPRETED or a.dtype == tl.float32 or (a.dtype != b.dtype and not a.dtype.is_fp8()):
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def _same(count: tl.tensor) -> tl.tensor:
    return count


# The bound of a `range`. The interpreter holds a scalar as an array, which NumPy refuses as an index.
bound = (lambda count: count if isinstance(count, int) else count.handle.data.item()) if INTERPRETED else _same
