"""Argument checks. Each error names the argument, what it was and what it must be."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
IDS = (torch.int64, torch.int32)
MAX_EXPERTS = 1 << 16
MAX_ROWS = 1 << 30
MAX_WIDTH = 1 << 20


def _known(condition: bool) -> bool:
    """False also where the compiler cannot tell, since a size comes from a tensor's values."""
    if condition is False or not torch.compiler.is_compiling():
        return condition
    return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_size(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}, but must be an integer")
    if _known(value < least) or _known(value > most):
        raise ValueError(f"{name} is {value}, but must be between {least} and {most}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} has dtype {dtype}, but must be {' or '.join(map(str, dtypes))}")


def check_tensor(
    name: str,
    value: object,
    shape: dict[str, int | None] | None,
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """`shape` names each dimension and gives its size, or None for any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, but must be a dense tensor")
    check_dtype(name, value.dtype, dtypes)
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device} like the other arguments")
    if shape is not None:
        check_shape(name, value.shape, shape)


def check_shape(name: str, sizes: Sequence[int], shape: dict[str, int | None]) -> None:
    fits = len(sizes) == len(shape)
    for size, got in zip(shape.values(), sizes, strict=False):
        fits = fits and (size is None or not _known(size != got))
    if not fits:
        wanted = ", ".join(dim if size is None else f"{dim}={size}" for dim, size in shape.items())
        raise ValueError(f"{name} has shape {list(sizes)}, but must be [{wanted}]")


def check_main_grad(main_grad: Tensor, shape: dict[str, int | None], device: torch.device) -> None:
    check_tensor("main_grad", main_grad, shape, (torch.float32,), device)
    if any(stride == 0 and size > 1 for stride, size in zip(main_grad.stride(), main_grad.shape, strict=True)):
        raise ValueError("main_grad is an expanded tensor, but each of its elements must have its own memory")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None where autocast is off."""
    kind = "cuda" if x.is_cuda else x.device.type  # torch is slow to spell it
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def compute_dtype(x: Tensor, x_name: str, others: dict[str, Tensor | None]) -> torch.dtype:
    """The autocast dtype if autocast is on. Otherwise x's, which the others must share."""
    if dtype := autocast_dtype(x):
        return dtype
    for name, other in others.items():
        if other is not None and other.dtype != x.dtype:
            raise TypeError(
                f"{name} has dtype {other.dtype}, but {x_name} has {x.dtype}: cast one, or use torch.autocast"
            )
    return x.dtype


def check_offset_values(offs: Tensor, rows: int) -> None:
    """Only on the CPU. On a GPU, reading them would stall the host, so kernels answer bad offsets with NaN."""
    if offs.is_cpu:
        start = 0
        for group, end in enumerate(offs.tolist()):
            if not start <= end <= rows:
                raise ValueError(
                    f"offs[{group}] is {end}, but must be between {start} and {rows}: "
                    "offs holds each group's end, which never decreases or passes the input's length"
                )
            start = end


def check_expert_ids(ids: Tensor, num_experts: int) -> None:
    """Only on the CPU, like `check_offset_values`."""
    if ids.is_cpu and len(bad := ids[(ids < 0) | (ids > num_experts)]):
        raise ValueError(
            f"top_k_index holds {int(bad[0])}, but ids must be between 0 and {num_experts - 1}, "
            f"or {num_experts} for an unused slot"
        )


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("moe_mx has no double backward, so it cannot run under create_graph=True")
