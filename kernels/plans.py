"""Launch plans: a pass that has run with the same shapes before is replayed, without the Python that worked it out.

A pass is recorded the second time that its shapes appear, so shapes that never return cost nothing. It gets a plan only
if it did nothing but allocate, take views and launch kernels that can be replayed. A replay allocates its results and
one scratch buffer, fills in the addresses, and launches the same kernels with the same arguments.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_mx.kernels import registry
from moe_mx.kernels.operands import Region, round_up

Results = Sequence[Tensor | None]
Pass = TypeVar("Pass", bound=Callable[..., Results])

MOST_PLANS = 256
MOST_SCRATCH = 1 << 30  # a larger pass outlasts its Python, and peaks lower when it allocates as it goes
ALIGNMENT = 1024
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_LEAVES, _SEQUENCES = frozenset((bool, str, torch.dtype, Region)), (tuple, list)  # spared the slow test for a tensor

_recording = threading.Lock()  # torch keeps some state of its dispatch modes for the whole process


@dataclass(eq=False)
class _Buffer:
    """Memory that a recorded pass was given or allocated, and the launches between which it was in use."""

    start: int
    size: int
    first: int = -1
    last: int = -1


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = [_Buffer(x.data_ptr(), _extent(x)) for x in inputs]
        self.allocated: list[_Buffer] = []
        self.trace = registry.Trace([], self.add)
        self.launches: list[registry.Launch] = []
        self.places: list[tuple[_Buffer | None, int]] = []  # of every address of every launch
        spans = sorted((each.start, each.start + each.size) for each in self.inputs if each.size)
        # An address in two inputs could belong to either.
        self.sound = all(end <= start for (_, end), (start, _) in pairwise(spans))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ALLOCATIONS:
            self.allocated.append(_Buffer(result.data_ptr(), result.untyped_storage().nbytes()))
        elif op._schema.is_mutable or not _are_views(tree_leaves(result), tree_leaves(args)):
            self.sound = False
        return result

    def find(self, address: int) -> _Buffer | None:
        """The latest allocation comes first, since it may have the memory of one that has been freed."""
        buffers = (*reversed(self.allocated), *self.inputs)
        return next((each for each in buffers if 0 <= address - each.start < each.size), None)

    def add(self, launch: registry.Launch) -> None:
        for address in launch.addresses:
            if buffer := self.find(address):
                buffer.first, buffer.last = buffer.first if buffer.last >= 0 else len(self.launches), len(self.launches)
            self.sound &= buffer is not None or not address
            self.places.append((buffer, address - buffer.start if buffer else 0))
        self.launches.append(launch)


def _extent(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def _are_views(results: list[Any], args: list[Any]) -> bool:
    storages = [x.untyped_storage() for x in args if isinstance(x, Tensor)]
    return all(isinstance(x, Tensor) and any(x.untyped_storage() is each for each in storages) for x in results)


def _pack(buffers: Sequence[_Buffer]) -> dict[_Buffer, int]:
    """An offset for each, so that two overlap only if no launch lies in the lives of both. The largest go first."""
    offsets: dict[_Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda each: -each.size):
        offset = 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if other.first <= buffer.last and buffer.first <= other.last and offsets[other] < offset + buffer.size:
                offset = max(offset, round_up(offsets[other] + other.size, ALIGNMENT))
        offsets[buffer] = offset
    return offsets


class _Plan(NamedTuple):
    choices: list[registry.Choice]
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype] | None]
    scratch: int
    bases: np.ndarray  # of each address, an index into: the inputs, the results, the scratch buffer, and null
    offsets: np.ndarray
    launch: Callable[[np.ndarray], None]

    def __call__(self, addresses: list[int], device: torch.device) -> Results:
        results = [
            form and torch.empty_strided(form[0], form[1], dtype=form[2], device=device) for form in self.results
        ]
        scratch = torch.empty(self.scratch, dtype=torch.uint8, device=device)
        addresses += [x.data_ptr() for x in results if x is not None]
        starts = np.array([*addresses, scratch.data_ptr(), 0], np.uint64)
        self.launch(starts[self.bases] + self.offsets)
        return results


def _plan_of(recorder: _Recorder, results: Results) -> _Plan | None:
    kernels, links = [choice.kernel for choice in recorder.trace.choices], {each.link for each in recorder.launches}
    if not recorder.sound or len(links) != 1 or not all(kernel.replayable for kernel in kernels):
        return None
    kept: list[_Buffer] = []
    for x in (x for x in results if x is not None):
        buffer = recorder.find(x.data_ptr())
        if (
            not buffer
            or buffer in (*recorder.inputs, *kept)
            or (buffer.start, buffer.size) != (x.data_ptr(), _extent(x))
        ):
            return None  # the result is not the whole of an allocation
        kept.append(buffer)
    packed = _pack([each for each in recorder.allocated if each.last >= 0 and each not in kept])
    scratch = max((offset + each.size for each, offset in packed.items()), default=0)
    if scratch > MOST_SCRATCH:
        return None
    own = [*recorder.inputs, *kept]
    where: dict[_Buffer | None, tuple[int, int]] = {each: (index, 0) for index, each in enumerate(own)}
    where |= {each: (len(own), offset) for each, offset in packed.items()}
    where[None] = len(own) + 1, 0
    bases = np.array([where[each][0] for each, _ in recorder.places], np.intp)
    offsets = np.array([where[each][1] + offset for each, offset in recorder.places], np.uint64)
    forms = [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]
    return _Plan(recorder.trace.choices, forms, scratch, bases, offsets, links.pop()(recorder.launches))


@dataclass
class _Entry:
    calls: int = 0
    plan: _Plan | None = None


@functools.lru_cache(maxsize=MOST_PLANS)
def _entry(key: Hashable) -> _Entry:
    return _Entry()


def _describe(values: Sequence[Any], key: list[Hashable], tensors: list[Tensor], addresses: list[int]) -> None:
    """Adds to the key all that a kernel's wrapper may look at."""
    for value in values:
        if value is None or type(value) in _LEAVES:
            key.append(value)
        elif isinstance(value, _SEQUENCES):
            key.append(len(value))
            _describe(value, key, tensors, addresses)
        elif isinstance(value, Tensor):
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            key += value.shape, value.stride(), value.dtype, address % 16
        else:
            key.append(value)


def _can_replay(x: Tensor) -> bool:
    return x.is_cuda


def planned(run: Pass) -> Pass:
    """Decorates a pass. Its arguments are tensors of one device, hashable values, and tuples and lists of these."""

    @functools.wraps(run)
    def call(*args: Any) -> Results:
        key: list[Hashable] = [run]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        _describe(args, key, tensors, addresses)
        if not _can_replay(tensors[0]) or registry.is_watched():
            return run(*args)
        device = tensors[0].device
        entry = _entry((*key, device, torch._C._get_sm_carveout_experimental()))
        if plan := entry.plan:
            if registry.confirm(plan.choices):
                return plan(addresses, device)
            entry.calls, entry.plan = 0, None
        if entry.calls != 1 or not _recording.acquire(blocking=False):
            entry.calls = entry.calls or 1
            return run(*args)
        try:
            with _Recorder(tensors) as recorder, registry.tracing(recorder.trace):
                results = run(*args)
            entry.calls, entry.plan = 2, _plan_of(recorder, results)
        finally:
            _recording.release()
        return results

    return cast(Pass, call)
