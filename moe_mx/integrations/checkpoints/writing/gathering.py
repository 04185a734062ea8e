"""Reading tensors that may be spread over ranks. Every rank of a sharded model makes the same calls."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_mx.parallel.checkpoint.pieces import held, overlap


def whole(name: str, x: Tensor, rows: slice | None = None) -> Tensor:
    """The tensor, or some of its first dimension. Only that much is gathered, and a plain tensor is not copied."""
    if not isinstance(x, DTensor):
        return x.detach() if rows is None else x.detach()[rows]
    if not x.ndim:
        return x.full_tensor().detach()
    shape, pieces = held(name, x)
    first, stop, _ = (rows or slice(None)).indices(shape[0])
    result = torch.zeros((stop - first, *shape[1:]), dtype=x.dtype, device=x.device_mesh.device_type)
    for offsets, piece in pieces.items():
        if boxes := overlap((first, *[0] * (result.ndim - 1)), result.shape, offsets, piece.shape):
            result[boxes[0]] = piece[boxes[1]]
    # Each byte is zero or is the right one, whichever ranks hold it, so the largest is exact.
    for group in x.device_mesh.get_all_groups():
        if group.size() > 1:
            dist.all_reduce(result.view(torch.uint8), dist.ReduceOp.MAX, group)
    return result
