"""How the layer's time and memory grow with ten times the tokens or the experts."""

import torch

import moe_mx
from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.timing import SECONDS, Clock, Step

DEVICE = torch.device("cuda")
BASE = shapes.LayerShape(tokens=16384, hidden=2048, intermediate=768, experts=32, top_k=8)


def layer_step(shape: shapes.LayerShape) -> Step:
    layer = moe_mx.Experts(shape.experts, shape.hidden, shape.intermediate, device=DEVICE, dtype=torch.bfloat16)
    x, dy = torch.randn(2, shape.tokens, shape.hidden, device=DEVICE, dtype=torch.bfloat16)
    index = shapes.choices(shape, 0, DEVICE)
    weights = torch.rand(index.shape, device=DEVICE)
    inputs = x.requires_grad_(), weights.requires_grad_(), *layer.parameters()
    return lambda: torch.autograd.grad(layer(x, index, weights), inputs, dy)


def cost(shape: shapes.LayerShape) -> tuple[float, float]:
    """Milliseconds and peak MiB, weights included."""
    torch.cuda.reset_peak_memory_stats()
    return Clock(DEVICE, SECONDS).ms(layer_step(shape)), torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    print(torch.cuda.get_device_name(), BASE)
    base = cost(BASE)
    print(f"as it is: {base[0]:.2f} ms, {base[1]:.0f} MiB")
    for field in ("tokens", "experts"):
        ms, mib = cost(BASE._replace(**{field: 10 * getattr(BASE, field)}))
        print(f"ten times the {field}: {ms / base[0]:.2f}x the time, {mib / base[1]:.2f}x the memory")


if __name__ == "__main__":
    main()
