"""Makes torch's `dcp.load` safe for codes. It casts what it reads, writes it in place, and tells no module."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from moe_mx.torch_internals import after_dcp_loads, tree_leaves

ENDS = ("up_proj", "down_proj", "_proj_scales")  # of the keys of codes and scales
# For tensors of a `state_dict`, what to call once `dcp.load` has written them.
when_loaded: dict[torch.Tensor, Callable[[], object]] = WeakTensorKeyDictionary()  # type: ignore[assignment]


def guard_dcp(imports: bool = False) -> None:
    """imports: also if the program has not imported dcp yet, which takes a second."""
    if "torch.distributed.checkpoint" in sys.modules or (imports and torch.distributed.is_available()):
        _patch()


@functools.cache
def _patch() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner

    plan = DefaultLoadPlanner.create_local_plan

    @functools.wraps(plan)
    def create_local_plan(self: Any) -> Any:
        made = plan(self)
        for key, own in self.state_dict.items():
            saved: Any = getattr(self.metadata.state_dict_metadata.get(key), "properties", None)
            dtypes = {saved.dtype, own.dtype} if saved and key.endswith(ENDS) else set()
            if len(dtypes) > 1 and not all(dtype.is_floating_point for dtype in dtypes):
                raise ValueError(
                    f"{key} is {saved.dtype} in the checkpoint and {own.dtype} here, and a cast would ruin quantized "
                    "experts. Make, load or quantize this model the way that the saved one was"
                )
        return made

    DefaultLoadPlanner.create_local_plan = create_local_plan  # type: ignore[method-assign]
    after_dcp_loads(_tell_the_modules)


def _tell_the_modules(state: dict[str, Any]) -> None:
    for x in tree_leaves(state):
        if isinstance(x, torch.Tensor) and x in when_loaded:
            when_loaded[x]()
