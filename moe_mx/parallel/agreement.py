"""Errors that every rank raises together. A rank that raised alone would leave the others waiting in a collective."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather(value: T, group: dist.ProcessGroup | None = None) -> dict[int, T]:
    """Each rank's value, by its global rank."""
    if not is_distributed():
        return {0: value}
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return dict(zip(dist.get_process_group_ranks(group or dist.group.WORLD), values, strict=True))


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
