"""Launch plans: a pass is recorded once for a class of token counts, and replayed without its Python.

It is recorded dry, at the top of the class, on the second call that falls in the class. It gets a plan only if it does
nothing but allocate, take views and launch kernels that can be replayed. A replay allocates its results and one scratch
buffer for the top of the class, and launches the same kernels with its own addresses and its true count. The kernels
find their groups in device memory, so the rows above the true count are rows of no group.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels import registry
from moe_mx.kernels.operands import round_up
from moe_mx.library import Tensors
from moe_mx.torch_internals import TorchDispatchMode, sm_carveout, tree_leaves

Pass = Callable[..., Tensors]
# For a token count and a pass's arguments: the lengths of its first inputs, and of its first results.
Lengths = Callable[..., tuple[Sequence[int], Sequence[int]]]

CLASS_BITS = 5  # of a count that its class keeps: 16 classes to each doubling, which waste under a sixteenth
MOST_PLANS = 1024
# A larger pass outlasts its Python, and peaks lower when it allocates as it goes.
MOST_SCRATCH, MOST_TOKEN_BYTES = 1 << 30, 1 << 29
ALIGNMENT = 1024
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

_recording = threading.Lock()  # torch keeps some state of its dispatch modes for the whole process


def top_of_class(count: int) -> int:
    return round_up(count, 1 << max(0, count.bit_length() - CLASS_BITS))


@dataclass(eq=False)
class _Buffer:
    """Memory that a recorded pass was given or allocated, and the launches between which it was in use."""

    start: int
    size: int
    first: int = -1
    last: int = -1


class _Recorder(TorchDispatchMode):
    """Nothing is computed while it records, so it stops a pass before torch or Triton would read a result."""

    def __init__(self, inputs: Sequence[Tensor], counted: int) -> None:
        """counted: how many of the first inputs are shorter in a replay."""
        super().__init__()
        self.inputs = [_Buffer(x.data_ptr(), _span(x.shape, x) * x.element_size()) for x in inputs]
        self.counted = self.inputs[:counted]
        self.allocated: list[_Buffer] = []
        self.trace = registry.Trace([], self.add)
        self.launches: list[registry.Launch] = []
        self.places: list[tuple[_Buffer | None, int]] = []  # of every address of every launch
        spans = sorted((each.start, each.start + each.size) for each in self.inputs if each.size)
        _require(all(end <= start for (_, end), (start, _) in pairwise(spans)))  # or an address could be either's

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allocates = op.overloadpacket.__name__ in ALLOCATIONS
        _require(allocates or op.is_view)
        result = op(*args, **(kwargs or {}))
        if allocates:
            self.allocated.append(_Buffer(result.data_ptr(), result.untyped_storage().nbytes()))
        else:  # `to` and `reshape` count as views, and may copy
            _require(all(x.untyped_storage() is args[0].untyped_storage() for x in tree_leaves(result)))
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
            _require((buffer is not None or not address) and not (launch.sweeps and buffer in self.counted))
            self.places.append((buffer, address - buffer.start if buffer else 0))
        self.launches.append(launch)


def _require(condition: object) -> None:
    if not condition:
        raise registry.NotReplayable


def _span(shape: Sequence[int], like: Tensor) -> int:
    """The elements from the first to the last of a tensor with this shape and `like`'s strides."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, like.stride(), strict=True)) if all(shape) else 0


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
    capacity: int
    forms: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None]  # of the results, and the scratch buffer
    program: registry.Program  # takes the addresses of the inputs, and then of those

    def __call__(self, addresses: list[int], count: int, lengths: Sequence[int]) -> Tensors:
        _, device, capacity, forms, program = self
        made = [form and torch.empty_strided(form[0], form[1], dtype=form[2], device=device) for form in forms]
        program((*addresses, *[x.data_ptr() for x in made if x is not None]), count, capacity)
        if count != capacity:
            for x, form, length in zip(made, forms, lengths, strict=False):
                if form:
                    x.resize_(length, *form[0][1:])  # type: ignore[union-attr]
        return made[:-1]


def _stand_ins(tensors: Tensors, lengths: Sequence[int]) -> Tensors:
    """Like the first tensors in all but their lengths and their values."""
    shapes = [None if x is None else (length, *x.shape[1:]) for x, length in zip(tensors, lengths, strict=False)]
    pairs = list(zip(tensors, shapes, strict=False))
    _require(sum(_span(shape, x) * x.element_size() for x, shape in pairs if shape) <= MOST_TOKEN_BYTES)
    return [
        shape and x.new_empty(_span(shape, x) + 16).as_strided(shape, x.stride(), x.data_ptr() % 16 // x.element_size())
        for x, shape in pairs
    ]


def _record(run: Pass, lengths: Sequence[int], tensors: Tensors, settings: Sequence[Hashable]) -> _Plan:
    tensors = *_stand_ins(tensors, lengths), *tensors[len(lengths) :]
    counted = sum(x is not None for x in tensors[: len(lengths)])
    with _Recorder([x for x in tensors if x is not None], counted) as recorder, registry.tracing(recorder.trace):
        results = run(tensors, *settings)
    links = {each.link for each in recorder.launches}
    _require(len(links) == 1)
    kept: list[_Buffer] = []
    for x in (x for x in results if x is not None):
        buffer = recorder.find(x.data_ptr())
        if not buffer or buffer in (*recorder.inputs, *kept) or (buffer.start, buffer.size) != (x.data_ptr(), x.nbytes):
            raise registry.NotReplayable  # a result must be the whole of an allocation
        kept.append(buffer)
    rooms = _pack([each for each in recorder.allocated if each.last >= 0 and each not in kept], kept)
    scratch = max((offset + each.size for each, offset in rooms[-1].items()), default=0)
    _require(scratch <= MOST_SCRATCH)
    where = {each: (index, 0) for index, each in enumerate((*recorder.inputs, *kept))}
    where |= {each: (index, at) for index, room in enumerate(rooms, len(recorder.inputs)) for each, at in room.items()}
    places = [(where[each][0], where[each][1] + offset) if each else None for each, offset in recorder.places]
    forms = [None if x is None else (tuple(x.shape), x.stride(), x.dtype) for x in results]
    choices, program = {each.request: each for each in recorder.trace.choices}, links.pop()(recorder.launches, places)
    return _Plan(choices, tensors[0].device, lengths[0], [*forms, ((scratch,), (1,), torch.uint8)], program)


@dataclass
class _Entry:
    calls: int = 0  # up to the one that records
    plan: _Plan | None = None


@functools.lru_cache(maxsize=MOST_PLANS)
def _entry(key: Hashable) -> _Entry:
    return _Entry()


def _can_replay(x: Tensor) -> bool:
    return x.is_cuda


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def planned(lengths_of: Lengths) -> Callable[[Pass], Pass]:
    """Decorates a pass, which takes a sequence of plain tensors of one device and then hashable settings.

    The token count is the length of the first tensor. Only the lengths that `lengths_of` gives may depend on it.
    """

    def decorate(run: Pass) -> Pass:
        @functools.wraps(run)
        def call(tensors: Tensors, *settings: Hashable) -> Tensors:
            first = tensors[0]
            if not _can_replay(first) or registry.is_watched() or not (count := first.shape[0]):
                return run(tensors, *settings)
            (of_inputs, of_results), capacity = lengths_of(count, tensors, *settings), top_of_class(count)
            # All that a kernel's wrapper may look at.
            key, addresses, counted = [run, settings, capacity, first.get_device(), sm_carveout()], [], len(of_inputs)
            for position, x in enumerate(tensors):
                if x is not None:
                    addresses.append(address := x.data_ptr())
                    key += position, x.shape[1:] if position < counted else x.shape, x.stride(), x.dtype, address % 16
            entry = _entry(tuple(key))
            if entry.calls == 1 and not _is_capturing(first) and _recording.acquire(blocking=False):
                try:
                    entry.plan = _record(run, lengths_of(capacity, tensors, *settings)[0], tensors, settings)
                    entry.calls = 2
                except registry.NotReplayable:
                    entry.calls = 2
                finally:
                    _recording.release()
            if plan := entry.plan:
                if registry.confirm(plan.choices):
                    return plan(addresses, count, of_results)
                entry.calls, entry.plan = 0, None
            entry.calls = entry.calls or 1
            return run(tensors, *settings)

        return call

    return decorate
