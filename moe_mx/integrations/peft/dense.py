"""PEFT's merges into a `moe_mx.Linear`, whose pass would round a small update back to the old codes.

Each kind of adapter has a `merge` and an `unmerge` of its own. Importing this module wraps them all.
"""

import functools
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from moe_mx.formats.merging import NEAR_CODES, steps_from_codes
from moe_mx.integrations.converter import is_quantizing, set_quantizing
from moe_mx.nn.linear import Linear
from moe_mx.torch_internals import is_plain


def would_round(module: nn.Module, w: Tensor) -> bool:
    """Whether its passes quantize floats that were dequantized. Others round without bias."""
    rows: Any = w.detach()[..., :16, :]
    rows = rows.full_tensor() if hasattr(rows, "device_mesh") else rows
    return is_quantizing(module) and is_plain(rows) and steps_from_codes(rows, "e4m3") < NEAR_CODES


def _following(method: Any) -> Any:
    @functools.wraps(method)
    def merge_or_unmerge(self: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self.get_base_layer()
        if isinstance(layer, Linear) and not self.merged:
            self.moe_mx_would_round = would_round(layer, layer.weight)
        result = method(self, *args, **kwargs)
        if getattr(self, "moe_mx_would_round", False) and isinstance(layer, Linear):
            set_quantizing(layer, not self.merged)
        return result

    return merge_or_unmerge


def _kinds(cls: type) -> set[type]:
    return {cls}.union(*map(_kinds, cls.__subclasses__()))


for _kind in _kinds(BaseTunerLayer):
    for _name in vars(_kind).keys() & {"merge", "unmerge"}:
        setattr(_kind, _name, _following(vars(_kind)[_name]))
