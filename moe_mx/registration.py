"""Listing the registry, and adding a kernel to it."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from moe_mx import checks
from moe_mx.kernels import ops, registry
from moe_mx.kernels.registry import F


class KernelInfo(NamedTuple):
    """One row of the registry. `archs` and `formats` are None where a kernel takes any."""

    name: str
    op: str
    backend: str
    priority: int
    archs: tuple[str, ...] | None
    formats: tuple[str, ...] | None
    needs: tuple[str, ...]
    tags: tuple[str, ...]


def _check_op(op: str) -> None:
    checks.check_choice("op", op, sorted({kernel.op for kernel in registry.kernels()}))


def _strings(name: str, values: Collection[str] | None) -> tuple[str, ...] | None:
    if values is None:
        return None
    if isinstance(values, str) or not isinstance(values, Collection) or not all(isinstance(v, str) for v in values):
        raise TypeError(f"{name} is {values!r}, but must be a list of strings")
    return tuple(values)


def list_kernels(op: str | None = None) -> list[KernelInfo]:
    """The registered kernels, of one operation or of all, highest priority first."""
    if op is not None:
        _check_op(op)
    rows = []
    for k in registry.kernels(op):
        fits = _strings("archs", k.archs), _strings("formats", k.formats)
        rows.append(KernelInfo(k.name, k.op, k.backend, k.priority, *fits, tuple(k.needs), tuple(k.tags)))
    return rows


def register_kernel(
    op: str,
    name: str,
    *,
    priority: int = 100,
    archs: Collection[str] | None = None,
    formats: Collection[str] | None = None,
    needs: Collection[str] = (),
    tags: Collection[str] = (),
    check: bool = False,
) -> Callable[[F], F]:
    """Decorates a kernel of your own, which `backend="auto"` then takes wherever it fits and has the top priority.

    archs: such as "sm_90" or "cpu". formats: such as "e4m3" or "bf16". needs: traits that a call must have.
    check: compare it with the reference at its first use, and pass it over with a warning if they differ.
    A kernel that raises `KernelUnavailable` is passed over in the same way.
    """
    _check_op(op)
    if not isinstance(name, str) or not name:
        raise TypeError(f"name is {name!r}, but must be a non-empty string")
    if name in {"auto", "user", registry.DRY_RUN, *(kernel.backend for kernel in registry.kernels())}:
        raise ValueError(f"name is {name!r}, but must not be that of a back end")
    checks.check_size("priority", priority, -(1 << 31), 1 << 31)
    lists = {"archs": archs, "formats": formats, "needs": needs, "tags": tags}
    fields = {key: _strings(key, values) for key, values in lists.items()}
    for format in fields["formats"] or ():
        checks.check_choice("a format", format, ("e4m3", "e5m2", "e2m1", "bf16", "fp16", "fp32"))
    for trait in fields["needs"] or ():
        checks.check_choice("a trait in needs", trait, ops.TRAITS)
    return registry.register(op, "user", priority, name=name, proven=() if check else None, **fields)
