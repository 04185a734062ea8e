"""Cutting groups into chunks, and summing each group's rows."""

import torch
from torch import Tensor

from moe_mx.kernels.cuda.common import cuda_kernel
from moe_mx.kernels.cuda.runtime.driver import Entry, launch
from moe_mx.kernels.operands import Groups, ceil_div, max_chunks

PLAN_GROUPS = Entry("layer/groups.cu", "plan_groups", 1024)
GROUP_SUMS = Entry("layer/groups.cu", "group_sums", 1024)


@cuda_kernel("plan_groups")
def plan_groups(offs: Tensor, rows: int) -> Groups:
    count = offs.shape[0]
    chunks = max_chunks(rows, count)
    tables = offs.new_empty(count + 1), offs.new_empty(count + 1), offs.new_empty((chunks, 4))
    out = Groups(*tables, offs.new_empty(1, dtype=torch.float32), offs.new_empty(1), int(rows))
    launch(PLAN_GROUPS, (), offs, 1, offs=offs, out=out, rows=rows, max_chunks=chunks)
    return out


@cuda_kernel("group_sums")
def group_sums(x: Tensor, groups: Groups) -> Tensor:
    width = x.shape[1]
    out = x.new_empty((groups.num_groups, width), dtype=torch.float32)
    grid = (groups.num_groups, ceil_div(width, 64))
    launch(GROUP_SUMS, (x.dtype,), x, grid, x=x, strides=x.stride(), groups=groups, out=out, width=width)
    return out
