"""Launch plans: a pass that has run with the same shapes before is replayed, without the Python that worked it out.

A pass is recorded the second time that its shapes appear, so shapes that never return cost nothing. It gets a plan only
if it did nothing but allocate, take views and launch kernels that can be replayed. A replay allocates its results and
one scratch buffer, and has its back end launch the same kernels with the same arguments, but for the addresses.
"""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_mx.kernels import registry
from moe_mx.kernels.operands import Operand, Region, round_up

Results = Sequence[Tensor | None]
Pass = TypeVar("Pass", bound=Callable[..., Results])

MOST_PLANS = 256
MOST_SCRATCH = 1 << 30  # a larger pass outlasts its Python, and peaks lower when it allocates as it goes
ALIGNMENT = 1024
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_LEAVES, _SEQUENCES = frozenset((bool, str, torch.dtype, Region)), (tuple, list)  # spared the slow test for a tensor

_recording = threading.Lock()  # torch keeps some state of its dispatch modes for the whole process


def _keys(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets).raw_repr()


# The dispatch keys of a tensor that is not plain memory, such as a meta, fake, batched or distributed one.
UNUSUAL = ~_keys("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")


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
        """The latest allocation comes first, since it may have the memory of one that has been freed.

        Null lies in none, not even in an input whose storage has been freed for the time being.
        """
        buffers = (*reversed(self.allocated), *self.inputs) if address else ()
        return next((each for each in buffers if 0 <= address - each.start < each.size), None)

    def add(self, launch: registry.Launch) -> None:
        for address in launch.addresses:
            if buffer := self.find(address):
                buffer.first, buffer.last = buffer.first if buffer.last >= 0 else len(self.launches), len(self.launches)
            self.sound &= buffer is not None or not address
            self.places.append((buffer, address - buffer.start if buffer else 0))
        self.launches.append(launch)
        places = [(index, 0) if address else None for index, address in enumerate(launch.addresses)]
        launch.link([launch], places)(tuple(launch.addresses), 1, 1)  # the rest of the pass may read its results


def _extent(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def _are_views(results: list[Any], args: list[Any]) -> bool:
    storages = [x.untyped_storage() for x in args if isinstance(x, Tensor)]
    return all(isinstance(x, Tensor) and any(x.untyped_storage() is each for each in storages) for x in results)


def _first_gap(buffer: _Buffer, offsets: dict[_Buffer, int]) -> int:
    """The lowest offset at which it overlaps none of these that is in use at any launch of its own life."""
    offset = 0
    for other in sorted(offsets, key=offsets.__getitem__):
        if other.first <= buffer.last and buffer.first <= other.last and offsets[other] < offset + buffer.size:
            offset = max(offset, round_up(offsets[other] + other.size, ALIGNMENT))
    return offset


def _pack(buffers: Sequence[_Buffer], results: Sequence[_Buffer]) -> list[dict[_Buffer, int]]:
    """The offsets of the buffers that lie in each result, and last of those in the scratch buffer.

    A result has room for those whose last launch comes before its first. The largest are placed first.
    """
    rooms: list[dict[_Buffer, int]] = [{} for _ in range(len(results) + 1)]
    for buffer in sorted(buffers, key=lambda each: -each.size):
        for room, result in zip(rooms, (*results, None), strict=True):
            offset = _first_gap(buffer, room)
            if result is None or (buffer.last < result.first and offset + buffer.size <= result.size):
                room[buffer] = offset
                break
    return rooms


class _Plan(NamedTuple):
    choices: dict[registry.Request, registry.Choice]
    device: torch.device
    forms: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None]  # of the results, and the scratch buffer
    launch: registry.Program  # takes the addresses of the inputs, and then of those

    def __call__(self, addresses: list[int]) -> Results:
        _, device, forms, launch = self
        made = [form and torch.empty_strided(form[0], form[1], dtype=form[2], device=device) for form in forms]
        launch((*addresses, *[x.data_ptr() for x in made if x is not None]), 1, 1)
        return made[:-1]


def _plan_of(recorder: _Recorder, results: Results, device: torch.device) -> _Plan | None:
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
    rooms = _pack([each for each in recorder.allocated if each.last >= 0 and each not in kept], kept)
    scratch = max((offset + each.size for each, offset in rooms[-1].items()), default=0)
    if scratch > MOST_SCRATCH:
        return None
    where = {each: (index, 0) for index, each in enumerate((*recorder.inputs, *kept))}
    where |= {each: (index, at) for index, room in enumerate(rooms, len(recorder.inputs)) for each, at in room.items()}
    places = [(where[each][0], where[each][1] + offset) if each else None for each, offset in recorder.places]
    forms = [None if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in results]
    choices = {choice.request: choice for choice in recorder.trace.choices}
    return _Plan(choices, device, [*forms, ((scratch,), (1,), torch.uint8)], links.pop()(recorder.launches, places))


@dataclass
class _Entry:
    calls: int = 0
    plan: _Plan | None = None


class Signature(NamedTuple):
    """A call's tensors, and what has been learnt in calls with tensors of the same forms."""

    known: dict[Hashable, Any]
    tensors: Sequence[Tensor | None]
    addresses: list[int]  # of those that are not None


@functools.lru_cache(maxsize=MOST_PLANS)
def _known(forms: Hashable) -> dict[Hashable, Any]:
    return {}


def _can_replay(x: Tensor) -> bool:
    return x.is_cuda


def signature_of(tensors: Sequence[Any]) -> Signature | None:
    """None unless each is a plain tensor or None, and nothing is watching.

    The forms are all that a check or a kernel's wrapper may look at.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or registry.is_watched():
        return None
    if torch._C._are_functorch_transforms_active():
        return None
    forms: list[Hashable] = [torch._C._get_sm_carveout_experimental()]
    addresses = []
    for x in tensors:
        if x is None:
            forms.append(None)
        elif isinstance(x, Tensor) and not torch._C._dispatch_keys(x).raw_repr() & UNUSUAL:
            addresses.append(address := x.data_ptr())
            forms += x.shape, x.stride(), x.dtype, x.get_device(), address % 16
        else:
            return None
    return Signature(_known(tuple(forms)), tensors, addresses)


def replay(signature: Signature | None, operands: Sequence[Operand | None], key: tuple[Any, ...], *args: Any) -> Any:
    """`key[0](*args)`, by its plan if it has one. The rest of the key is what the arguments hold beside tensors.

    operands: further inputs, whose forms follow from the signature and the key.
    """
    run = key[0]
    if signature is None:
        return run(*args)
    known, tensors, addresses = signature
    if any(operands):
        parts = [part for operand in operands if operand for part in operand[:2]]
        key += tuple([operand is None for operand in operands])
        tensors, addresses = (*tensors, *parts), addresses + [part.data_ptr() for part in parts]
    entry = known.get(key) or known.setdefault(key, _Entry())
    if plan := entry.plan:
        if registry.confirm(plan.choices):
            return plan(addresses)
        entry.calls, entry.plan = 0, None
    inputs = [x for x in tensors if x is not None]
    if entry.calls != 1 or not _can_replay(inputs[0]) or not _recording.acquire(blocking=False):
        entry.calls = entry.calls or 1
        return run(*args)
    try:
        with _Recorder(inputs) as recorder, registry.tracing(recorder.trace):
            results = run(*args)
        entry.calls, entry.plan = 2, _plan_of(recorder, results, inputs[0].device)
    finally:
        _recording.release()
    return results


def _flatten(values: Sequence[Any], key: list[Hashable], tensors: list[Tensor]) -> None:
    for value in values:
        if value is None or type(value) in _LEAVES:
            key.append(value)
        elif isinstance(value, _SEQUENCES):
            key.append(len(value))
            _flatten(value, key, tensors)
        elif isinstance(value, Tensor):
            key.append(Tensor)
            tensors.append(value)
        else:
            key.append(value)


def planned(run: Pass) -> Pass:
    """Decorates a pass. Its arguments are tensors of one device, hashable values, and tuples and lists of these."""

    @functools.wraps(run)
    def call(*args: Any) -> Results:
        key: list[Hashable] = [run]
        tensors: list[Tensor] = []
        _flatten(args, key, tensors)
        return replay(signature_of(tensors), (), tuple(key), *args)

    return cast(Pass, call)
