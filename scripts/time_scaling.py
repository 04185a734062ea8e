"""How the layer's time and memory grow with ten times the tokens or the experts, and what a call costs the host."""

import time
from collections.abc import Callable

import torch

import moe_mx
from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.timing import Clock, Step
from moe_mx.nn.baseline import Bf16Experts

DEVICE = torch.device("cuda")
BASE = shapes.LayerShape(tokens=16384, hidden=2048, intermediate=768, experts=32, top_k=8)


def layer_step(shape: shapes.LayerShape, kind: type[moe_mx.Experts] = moe_mx.Experts) -> Step:
    layer = kind(shape.experts, shape.hidden, shape.intermediate, device=DEVICE, dtype=torch.bfloat16)
    x, dy = torch.randn(2, shape.tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
    index = shapes.choices(shape, 0, DEVICE)
    weights = torch.rand(index.shape, device=DEVICE)
    inputs = x.requires_grad_(), weights.requires_grad_(), *layer.parameters()
    return lambda: torch.autograd.grad(layer(x, index, weights), inputs, dy)


def op_step(grouped_mm: Callable[..., torch.Tensor]) -> Step:
    x, w = (torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in ((256, 256), (2, 256, 256)))
    offs = torch.tensor([100, 256], device=DEVICE, dtype=torch.int32)
    return lambda: torch.autograd.grad(grouped_mm(x, w, offs=offs), (x, w), x)


def cost(shape: shapes.LayerShape) -> tuple[float, float]:
    """Milliseconds and peak MiB, weights included."""
    torch.cuda.reset_peak_memory_stats()
    return Clock(DEVICE, 0.6).ms(layer_step(shape)), torch.cuda.max_memory_allocated() / 2**20


def host_microseconds(step: Step, repeats: int = 500) -> float:
    step()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return 1e6 * (time.perf_counter() - start) / repeats


def main() -> None:
    print(torch.cuda.get_device_name(), BASE)
    base = cost(BASE)
    print(f"as it is: {base[0]:.2f} ms, {base[1]:.0f} MiB")
    for field in ("tokens", "experts"):
        ms, mib = cost(BASE._replace(**{field: 10 * getattr(BASE, field)}))
        print(f"ten times the {field}: {ms / base[0]:.2f}x the time, {mib / base[1]:.2f}x the memory")
    small = shapes.LayerShape(128, 256, 128, 4, 2)
    pairs = {
        "grouped_mm": (op_step(moe_mx.grouped_mm), op_step(torch.nn.functional.grouped_mm)),
        "Experts": (layer_step(small), layer_step(small, Bf16Experts)),
    }
    for name, (ours, bf16) in pairs.items():
        print(f"host time of {name}: {host_microseconds(ours):.0f} us, bf16 {host_microseconds(bf16):.0f} us")


if __name__ == "__main__":
    main()
