"""Whether MXFP4 weights that a caller holds keep their values under shared scales."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from moe_mx.formats.codes import Codes
from moe_mx.formats.tensor import MXTensor
from moe_mx.kernels.operands import BLOCK
from moe_mx.torch_internals import is_plain, times_changed

# By the memory of the codes and that of the scales, so that an answer outlives the view that was asked about.
_answers: WeakKeyDictionary[Any, WeakKeyDictionary[Any, dict[Any, tuple[Any, bool]]]] = WeakKeyDictionary()


def known_exact_in_tiles(w: MXTensor) -> bool:
    """w: e2m1 [E, K, N]. It is read once, and again when it has changed. False where it cannot be read or followed."""
    parts = w.data, w.scales
    if w.length % BLOCK or not w.data.numel() or not all(is_plain(x) and not x.is_inference() for x in parts):
        return False
    answers = _answers.setdefault(w.data.untyped_storage(), WeakKeyDictionary())
    views = answers.setdefault(w.scales.untyped_storage(), {})
    view, changes = tuple((x.storage_offset(), x.shape, x.stride()) for x in parts), tuple(map(times_changed, parts))
    if view not in views or views[view][0] != changes:
        if w.data.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        views[view] = (
            changes,
            Codes(w.data.view(torch.uint8).mT, w.scales.view(torch.uint8).mT, "e2m1").exact_in_tiles(),
        )
    return views[view][1]
