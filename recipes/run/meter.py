"""Reading a step's results and timing it, without making the GPU wait for the host."""

import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_mx.recipes.run.folder import Row

# Dense bf16 TFLOP/s in NVIDIA's data sheets. The first name that is part of a card's own applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "NVIDIA B200": 2250,
    "A100": 312,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for card, peak in PEAK_TFLOPS.items() if card in name), None)


class Moment:
    """The time at which the device finishes all that has been asked of it so far."""

    def __init__(self, device: torch.device) -> None:
        self.seconds, self.event = time.perf_counter(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def seconds_since(self, start: "Moment") -> float:
        """Waits for this moment to pass."""
        if self.event is None:
            return self.seconds - start.seconds
        self.event.synchronize()
        return start.event.elapsed_time(self.event) / 1000  # type: ignore[union-attr]


def peak_memory(device: torch.device) -> int | None:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Work:
    """What a step is, over all ranks."""

    tokens: int
    flops_per_token: int | None
    peak_flops: float | None  # a second


class Reading:
    """A step's metrics on their way to the host. Ask for `row` a step later, when they have long arrived."""

    def __init__(self, step: int, work: Work, metrics: dict[str, Any], start: Moment, device: torch.device) -> None:
        self.step, self.work, self.start, self.device = step, work, start, device
        self.metrics = {k: v.to("cpu", non_blocking=True) if isinstance(v, Tensor) else v for k, v in metrics.items()}
        self.end = Moment(device)

    def row(self) -> Row:
        seconds = self.end.seconds_since(self.start)
        metrics: Row = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in self.metrics.items()}
        speed = metrics.get("conversation_tokens", self.work.tokens) / seconds  # Padding does not count.
        row = {
            "step": self.step,
            **metrics,
            "tokens": self.step * self.work.tokens,
            "tokens_per_second": round(speed, 1),
        }
        if self.work.flops_per_token:
            row["model_flops_per_second"] = flops = round(self.work.flops_per_token * speed)
            if self.work.peak_flops:
                row["mfu"] = round(flops / self.work.peak_flops, 4)
        return row | {"peak_memory_bytes": peak_memory(self.device)}
