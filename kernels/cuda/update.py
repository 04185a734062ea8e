"""The optimizer's step."""

import torch
from torch import Tensor

from moe_mx.kernels.cuda.common import TILE_THREADS, cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.ops import ALIGNED_ROWS
from moe_mx.kernels.updates import Rates, Trained

UPDATE = Entry("optim/update.cu", "update_tiles", TILE_THREADS)


@cuda_kernel("update_tiles", needs=(ALIGNED_ROWS,))
def update_tiles(grad: Tensor, shape: tuple[int, int, int], out: Trained, rates: Rates) -> None:
    template = grad.dtype, out.weights.dtype, torch.uint8 if out.scales is None else out.scales.dtype
    launch(
        UPDATE,
        template,
        grad,
        out.steps.numel(),
        grad=grad,
        **out._asdict(),
        rows=shape[1],
        columns=shape[2],
        **rates.for_kernels(),
    )
