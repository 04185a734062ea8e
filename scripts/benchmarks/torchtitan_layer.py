"""Times torchtitan 0.3's whole MoE layer, forward and backward, as it comes and under `fused_experts`.

    python -m scripts.benchmarks.torchtitan_layer [--tokens 16384] [--device cpu]

The layer has Qwen3-30B-A3B's size, or a tiny one on the CPU. Each side is compiled as torchtitan's trainer compiles it,
holds the same bf16 weights, and must give the stock layer's results to within the error of quantization.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.models.common import config_utils

from moe_mx.cli.bench.timing import SECONDS, Clock
from moe_mx.integrations.torchtitan import fused_experts
from scripts.benchmarks import models

SIZES = {"cuda": (2048, 768, 128, 8), "cpu": (64, 32, 4, 2)}
LEAST_ERROR, MOST_ERROR = 0.01, 0.1
STOCK = "bf16"
SIDES: dict[str, Callable[[Any], Any]] = {STOCK: lambda routed: routed, "moe_mx fused_experts": fused_experts}


def build(side: str, device: torch.device) -> nn.Module:
    hidden, width, count, k = SIZES[device.type]
    shared = {"dim": hidden, "num_experts": count, "top_k": k}
    router = config_utils.make_router_config(**shared, gate_param_init={}, score_func="softmax", route_norm=True)
    routed = config_utils.make_routed_experts_config(**shared, hidden_dim=width, param_init={}, comm_backend="standard")
    config = config_utils.make_moe_config(num_experts=count, router=router, routed_experts=SIDES[side](routed))
    with device:
        layer = config.build()
    for parameter in layer.parameters():
        parameter.data = parameter.data.bfloat16()
    return layer


def step_of(layer: nn.Module, x: Tensor, dy: Tensor) -> Callable[[], list[Tensor]]:
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")

    def step() -> list[Tensor]:
        layer.zero_grad()
        x.grad = None
        (y := compiled(x)).backward(dy)
        return [y.detach(), x.grad, layer.router.gate.weight.grad, layer.routed_experts.inner_experts.w2_EDF.grad]

    return step


def main() -> int:
    parser = models.parser_for(__doc__, SECONDS)
    parser.add_argument("--tokens", type=int, default=16384)
    args = parser.parse_args()
    results, device = models.Results(args), torch.device(args.device)
    torch.manual_seed(0)
    torch._dynamo.config.capture_scalar_outputs = True
    x, dy = (torch.randn(1, args.tokens, SIZES[device.type][0]).to(device, torch.bfloat16) for _ in range(2))
    stock = build(STOCK, device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.02)
    for side in SIDES:
        layer = build(side, device)
        layer.load_state_dict(stock.state_dict())
        step = step_of(layer, x.requires_grad_(), dy)
        got, ms = [result.float() for result in step()], Clock(device, args.seconds).ms(step)
        if side == STOCK:
            expected, stock_ms = got, ms
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(got, expected, strict=True)]
        right = all((0 if side == STOCK else LEAST_ERROR) <= error < MOST_ERROR for error in errors)
        line = f"{side:42} {ms:7.2f} ms  {stock_ms / ms:.2f}x  error {max(errors):.3f}"
        results.add(line, {"what": side, "tokens": args.tokens, "ms": ms, "errors": errors, "right": right})
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
