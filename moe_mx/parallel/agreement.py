"""How ranks agree on values and on errors. A rank that raised alone would leave the others waiting in a collective."""

import contextlib
import datetime
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
PATIENCE = datetime.timedelta(hours=24)

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the world's group


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def host_group(use: str) -> dist.ProcessGroup | None:
    """All ranks, in a group that needs no GPU and outwaits a slow disk. Every rank calls it. Each use has its own."""
    if not is_distributed():
        return None
    groups = _host_groups.setdefault(dist.group.WORLD, {})
    if use not in groups:
        groups[use] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return groups[use]


def devices_of(group: dist.ProcessGroup) -> tuple[str, ...]:
    """The types of device whose tensors the group takes."""
    return tuple(pair.partition(":")[0] for pair in dist.get_backend_config(group).split(","))


def summed(x: Tensor, group: dist.ProcessGroup, devices: tuple[str, ...]) -> Tensor:
    """The sum over the ranks: on x's device if that is among the group's `devices`. The CPU is not among NCCL's."""
    total = x.clone() if x.device.type in devices else x.to(devices[0])
    dist.all_reduce(total, group=group)
    return total


def gather(value: T, group: dist.ProcessGroup | None = None) -> dict[int, T]:
    """Each rank's value, by its global rank."""
    if not is_distributed():
        return {0: value}
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return dict(zip(dist.get_process_group_ranks(group or dist.group.WORLD), values, strict=True))


def to_first(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """All ranks' values on the group's first rank, and none on the others. Without a group, this rank is alone."""
    values = [value] if group is None else [] if group.rank() else [value] * group.size()
    if group is not None:
        dist.gather_object(value, values or None, group=group, group_dst=0)
    return values


def from_first(values: list[T], group: dist.ProcessGroup | None) -> T:
    """This rank's entry in the first rank's list."""
    own: list[Any] = [values[0] if values else None]
    if group is not None:
        dist.scatter_object_list(own, values or None, group=group, group_src=0)
    return own[0]


@contextlib.contextmanager
def together(kind: type[Exception], group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the body raises on any rank, the others raise `kind` with its message. The body runs no collective."""
    try:
        yield
    except Exception as error:
        gather(str(error), group)
        raise
    for rank, message in gather(None, group).items():
        if message is not None:
            raise kind(f"on rank {rank}: {message}")


def check_same(what: str, values: Mapping[str, object], group: dist.ProcessGroup | None = None) -> None:
    """Raises ValueError on every rank of `group` unless all passed the same `values`, compared by their `repr`."""
    (first, expected), *others = gather({key: repr(value) for key, value in values.items()}, group).items()
    for rank, found in others:
        for key in expected | found:
            if expected.get(key) != found.get(key):
                raise ValueError(
                    f"{what} must be the same on every rank, but {key} is {expected.get(key, 'missing')} "
                    f"on rank {first} and {found.get(key, 'missing')} on rank {rank}"
                )
