"""Where a step's time goes, kernel by kernel, and what the card could do at best."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_mx import torch_internals
from moe_mx.cli.bench.timing import Clock, Step
from moe_mx.kernels import registry
from moe_mx.kernels.operands import Groups

ON_WEIGHTS = ("weights_gemm", "activated_gemm")  # whose glue is made of other operations


@dataclasses.dataclass(frozen=True)
class KernelCall:
    request: registry.Request
    arguments: tuple[Any, ...]
    bytes: int
    flops: int

    def __call__(self) -> None:
        registry.dispatch(self.request, *self.arguments)


def _flops(op: str, arguments: tuple[Any, ...]) -> int:
    """Padding does not count as work."""
    if op in ON_WEIGHTS:
        return 2 * arguments[5].numel() * arguments[1].values.shape[2] * (2 if arguments[1].packed == 2 else 1)
    return 2 * arguments[2].rows * math.prod(arguments[3].shape[1:]) if op.endswith("wgrad") else 0


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, Groups):
        for part in value:
            yield from _tensors(part)


def record(step: Step) -> list[KernelCall]:
    """The kernel calls of one step, with their arguments, less those that other kernels make."""
    calls: list[KernelCall] = []

    def note(request: registry.Request, arguments: tuple[Any, ...], result: object) -> None:
        moved = sum(tensor.nbytes for tensor in _tensors((arguments, result)))
        calls.append(KernelCall(request, arguments, moved, _flops(request.op, arguments)))

    with registry.watching(note):
        step()
    return [part for call in calls for part in _parts(call)]


def _parts(call: KernelCall) -> list[KernelCall]:
    """The call, or the kernels that it is made of."""
    kernel = registry.choose(call.request).kernel
    if call.request.op not in ON_WEIGHTS or registry.GLUE not in kernel.tags:
        return [call]
    with torch.no_grad():
        parts = record(functools.partial(kernel.run, *call.arguments))
    return [
        dataclasses.replace(part, flops=call.flops) if part.request.op == "grouped_gemm" else part for part in parts
    ]


@torch.no_grad()
def time_calls(calls: list[KernelCall], clock: Clock, alone: bool) -> list[dict[str, Any]]:
    """Replays the calls in order. With `alone`, also runs each by itself at sustained load."""
    rows = []
    for call, ms in zip(calls, clock.each_ms(calls), strict=True):
        unit, work = ("TFLOP/s", call.flops / 1e9) if call.flops else ("TB/s", call.bytes / 1e9)
        row = {"kernel": registry.choose(call.request).kernel.name, "ms": ms, "rate": work / ms, "unit": unit}
        if alone and call.request.op not in ("plan_groups", "route"):
            row["rate_alone"] = work / clock.ms(call)
        rows.append(row)
    return rows


def ceilings(clock: Clock) -> dict[str, float]:
    """The card's copy bandwidth, and the rate of its vendor's dense FP8 GEMM if it has one."""
    clock = Clock(clock.device, clock.seconds)  # replayed from a CUDA graph, a copy is a fifth slower
    on_gpu = clock.device.type == "cuda"
    source = torch.randn((16384, 16384) if on_gpu else (2048, 2048), device=clock.device, dtype=torch.bfloat16)
    rates = {"TB/s": 2 * source.nbytes / 1e9 / clock.ms(functools.partial(torch.empty_like(source).copy_, source))}
    if on_gpu and torch.version.cuda and torch.cuda.get_device_capability(clock.device) >= (8, 9):
        a, b = (source[:, :8192] * 64).to(torch.float8_e4m3fn).chunk(2)
        one = torch.ones((), device=clock.device)
        ms = clock.ms(lambda: torch_internals.scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16))
        rates["TFLOP/s"] = 2 * a.numel() * len(b) / 1e9 / ms
    return rates
