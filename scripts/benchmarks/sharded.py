"""Times forward and backward of sharded experts on one NCCL rank: all that expert parallelism costs but the links.

python -m scripts.benchmarks.sharded
"""

import copy
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import moe_mx
from moe_mx.cli.bench.shapes import LAYERS, LayerShape, choices
from moe_mx.cli.bench.timing import SECONDS, Clock
from moe_mx.nn.baseline import bf16_experts
from scripts.benchmarks import models

EXCHANGES = ({"chunks": 1}, {"chunks": 2}, {"chunks": 4}, {"capacity": 1.0})
# One GPU's share of each layer.
SHAPES = {"dsv3": LAYERS["dsv3"], "qwen3-235b": LayerShape(16384, 4096, 1536, 16, 8)}


def time_layer(shape: LayerShape, mesh: DeviceMesh, clock: Clock) -> list[float]:
    """Milliseconds in compiled bf16, unsharded, and sharded with each exchange."""
    index = choices(shape, 0, clock.device)
    with clock.device:
        layer = moe_mx.Experts(shape.experts, shape.hidden, shape.intermediate, dtype=torch.bfloat16)
        x, dy = (torch.randn(shape.tokens, shape.hidden, dtype=torch.bfloat16) for _ in range(2))
        inputs = x.requires_grad_(), torch.rand(index.shape, requires_grad=True)

    def step(forward: Callable[..., Tensor], module: torch.nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(x, index, inputs[1]), (*inputs, *module.parameters()), dy)

    bf16 = functools.partial(
        torch.compile(bf16_experts, dynamic=False), gate_up=layer.gate_up_proj, down=layer.down_proj
    )
    times = [clock.ms(functools.partial(step, forward, layer)) for forward in (bf16, layer)]
    expected = step(layer, layer)[0].float()
    for options in EXCHANGES:
        sharded = moe_mx.expert_parallel(copy.deepcopy(layer), mesh, **options)
        if not (step(sharded, sharded)[0] - expected).norm() < 0.01 * expected.norm():
            raise SystemExit(f"the sharded layer is wrong with {options}")
        times.append(clock.ms(functools.partial(step, sharded, sharded)))
    return times


def main() -> None:
    args = models.parser_for(__doc__, SECONDS).parse_args()
    results, on_gpu = models.Results(args), args.device == "cuda"
    device = torch.device("cuda:0" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh, clock = init_device_mesh(device.type, (1,)), Clock(device, args.seconds)
    print(f"ms: compiled bf16, unsharded, and with {EXCHANGES}")
    for name, shape in (SHAPES if on_gpu else {"tiny": LayerShape(32, 64, 32, 4, 2)}).items():
        times = time_layer(shape, mesh, clock)
        results.add(" ".join([name, *(f"{ms:.1f}" for ms in times)]), {"what": name, "ms": times, "right": True})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
