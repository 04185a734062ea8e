"""What the CUDA kernels' wrappers share."""

import functools
import math

from torch import Tensor

from moe_mx.kernels.cuda.runtime import compiler
from moe_mx.kernels.registry import register

TILE_THREADS = 256  # of a block that holds a 128 x 128 tile

cuda_kernel = functools.partial(
    register, backend="cuda", priority=20, archs=("sm_90",), missing=compiler.missing, replayable=True
)


def in_vectors(x: Tensor) -> bool:
    """Whether x can be read eight values at a time, from aligned addresses."""
    strides = x.stride()
    return strides[-1] == 1 and not (x.data_ptr() % 16 or math.gcd(x.shape[-1], *strides[:-1]) % 8)
