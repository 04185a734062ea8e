"""The opt-in reuse of quantized weights across micro-batches."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from moe_mx.kernels.operands import Operand

# The scope lives in torch's thread-local state, which a backward pass carries to autograd's own threads.
KEY = "moe_mx.reuse_weights"


@dataclass
class _Use:
    """One orientation of a weight, between two of its changes."""

    operand: Operand | None = None
    count: int = 0
    expected_again: bool = True


@dataclass
class _Kept:
    owner: weakref.ref[Tensor] | None  # the parameter whose version counts; None if nothing may be kept
    version: int = -1
    uses: dict[Hashable, _Use] = field(default_factory=dict)

    def is_orphaned(self) -> bool:
        return self.owner is not None and self.owner() is None

    def drop(self) -> None:
        """A weight that was used once is cheaper to convert inside its GEMM, until it is used twice again."""
        self.uses = {key: _Use(None, 0, use.count != 1) for key, use in list(self.uses.items())}


class _Scope:
    """Only a parameter's memory is known to hold the same thing from call to call: a compiler reuses its buffers."""

    def __init__(self) -> None:
        self.storages: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _Kept]] = weakref.WeakKeyDictionary()

    def note(self, owner: Tensor, values: Tensor) -> _Kept:
        views = self.storages.setdefault(values.untyped_storage(), {})
        kept = views.get(values.data_ptr())
        if kept is None or kept.is_orphaned():
            unversioned = owner.is_inference() or _is_gathered(owner)  # neither has a version that follows its values
            kept = views[values.data_ptr()] = _Kept(None if unversioned else weakref.ref(owner))
        return kept

    def use_of(self, w: Tensor, how: Hashable) -> _Use | None:
        kept = self.storages.get(w.untyped_storage(), {}).get(w.data_ptr())
        if kept is None or kept.is_orphaned():
            base = w if w._base is None else w._base
            if isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad):
                kept = self.note(base, w)
        owner = kept.owner() if kept and kept.owner else None
        if kept is None or owner is None:
            return None
        if kept.version != owner._version:
            kept.drop()
            kept.version = owner._version
        key = w.shape, w.stride(), w.dtype, how
        return kept.uses.get(key) or kept.uses.setdefault(key, _Use())

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Drops every weight, since optimizers may step a copy, and callbacks write through `.data` after a step."""
        for views in list(self.storages.values()):
            for kept in list(views.values()):
                kept.drop()
        # A compiled graph hands on views that no longer name their parameter.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if type(parameter) is nn.Parameter and parameter.ndim == 3:
                    self.note(parameter, parameter)


def shards_of(state: Any) -> list[Any]:
    """FSDP2's record of each parameter that it manages, from a module's state. Any other kind of state has none."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [shard for group in groups if group for shard in group.fsdp_params]


def _is_gathered(parameter: Tensor) -> bool:
    """Whether FSDP fills this parameter from its shards. Keeping it whole would also undo the sharding."""
    if getattr(parameter, "_fsdp_flattened", False):
        return True
    composable = sys.modules.get("torch.distributed._composable_state")
    states = [ref() for ref in composable._module_state_mapping.values()] if composable else []
    return any(getattr(shard, "_unsharded_param", None) is parameter for state in states for shard in shards_of(state))


def _warms_up_a_graph(device: torch.device) -> bool:
    """Inductor does that on a stream of its own, and in a pool of memory that may keep nothing."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch._C._is_key_in_tls("tree_manager_containers"):
        return False
    manager = trees.get_manager(device.index, create_if_none_exists=False)
    return manager is not None and manager.stream == torch.cuda.current_stream(device)


def _scope() -> _Scope | None:
    return torch._C._get_obj_in_tls(KEY)[0] if torch._C._is_key_in_tls(KEY) else None


def is_open() -> bool:
    return _scope() is not None


def _stash(scope: _Scope | None) -> None:
    if scope is None and hasattr(torch._C, "_remove_obj_from_tls"):
        return torch._C._remove_obj_from_tls(KEY)
    # torch 2.11 takes no reference to what it stashes, and yet drops one later. Only this thread knows the box.
    box = [scope]
    references = sys.getrefcount(box)
    torch._C._stash_obj_in_tls(KEY, box)
    if sys.getrefcount(box) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(box))


@contextlib.contextmanager
def reuse_weights() -> Iterator[None]:
    """Inside this scope, each parameter is quantized once for forward and once for backward, until it changes.

    It may span a whole training run, and costs two bytes a weight. It sees the step of any torch optimizer and any
    in-place operation, but not a write through `.data` between two calls with no step between them.
    """
    if _scope() is not None:
        yield
        return
    scope = _Scope()
    _stash(scope)
    try:
        with register_optimizer_step_post_hook(scope.after_step):
            yield
    finally:
        scope.storages.clear()
        _stash(None)


def note(parameter: Tensor, values: Tensor) -> None:
    """Tells an open scope that `values` change only with `parameter`, as a DTensor's local tensor does."""
    if (scope := _scope()) is not None:
        scope.note(parameter, values)


def reused(w: Tensor, how: Hashable, quantize: Callable[[], Operand]) -> Operand | None:
    """What `quantize` returned since `w` last changed, or None if no scope keeps it."""
    scope = _scope()
    # A CUDA graph must hold its own quantization, or its replays would not follow the weights.
    if scope is None or (w.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    use = scope.use_of(w, (how, torch._C._cuda_getCurrentRawStream(w.get_device()) if w.is_cuda else None))
    if use is None:
        return None
    use.count += 1
    if (
        use.operand is None
        and (use.expected_again or use.count > 1)
        and not (w.is_cuda and _warms_up_a_graph(w.device))
    ):
        use.operand = quantize()
    return use.operand
