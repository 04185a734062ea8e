"""The opt-in reuse of quantized weights across micro-batches."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Operand

# For the whole process, since backward runs on autograd's own threads. An entry dies with its weights' storage.
_cache: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, tuple[int, Operand]]]
_cache = weakref.WeakKeyDictionary()
_open_scopes = 0
_lock = threading.Lock()


@contextlib.contextmanager
def reuse_weights() -> Iterator[None]:
    """Inside this scope, each weight is quantized once for forward and once for backward, and then reused.

    It costs two bytes a weight until the scope ends. Step the optimizer outside it: fused optimizers change weights
    in a way that cannot be seen from here.
    """
    global _open_scopes
    with _lock:
        _open_scopes += 1
    try:
        yield
    finally:
        with _lock:
            _open_scopes -= 1
            if not _open_scopes:
                _cache.clear()


def quantized_weights(w: Tensor, settings: Settings) -> Operand:
    """w: [E, rows, depth]."""
    how = (settings.tile, settings.rounding, settings.backend)
    # A CUDA graph must hold its own quantization, or its replays would not follow the weights.
    if not _open_scopes or (w.is_cuda and torch.cuda.is_current_stream_capturing()):
        return ops.quantize_weights(w, *how)
    stream = torch.cuda.current_stream(w.device) if w.is_cuda else None
    key = (w.storage_offset(), w.shape, w.stride(), w.dtype, stream, how)
    version = 0 if w.is_inference() else w._version
    views = _cache.setdefault(w.untyped_storage(), {})
    if key not in views or views[key][0] != version:
        views[key] = (version, ops.quantize_weights(w, *how))
    return views[key][1]
