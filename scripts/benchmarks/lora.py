"""LoRA on quantized experts: its speed beside PEFT on bf16, and the memory and speed of two large models.

speed: forward and backward of four Qwen3-30B-A3B layers with a vocabulary of 8,192, on 4 x 1,024 tokens, with rank-16
    adapters on the experts. The other side is PEFT on `experts_implementation="grouped_mm"`.
A model: a whole step at full size, with gradient checkpointing, rank-8 adapters on all experts and fused AdamW.
Weights and tokens are random.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import peft
import torch

import moe_mx
from moe_mx.formats.codes import Codes
from moe_mx.nn.frozen import codes_of, is_frozen, measure_range, projections
from scripts.benchmarks import models

# Each model's format, and the length of its one sequence.
LARGE = {"qwen3-30b-a3b": ("e4m3", 4096), "gpt-oss-120b": ("e2m1", 1024)}


def with_lora(model: Any, rank: int) -> Any:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=targets)
    with torch.device(model.device):
        return peft.get_peft_model(model, config).train()


def speed(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    theirs = with_lora(models.build("qwen3-30b-a3b", args.device, **models.FOUR_LAYERS), 16)
    for name, parameter in theirs.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    moe_mx.quantize_experts(ours := copy.deepcopy(theirs))
    tokens = models.random_tokens(ours, 4, 1024 if args.device == "cuda" else 16)

    def step(model: Any) -> torch.Tensor:
        model.zero_grad()
        (loss := models.loss_of(model, tokens)).backward()
        return loss.detach()

    loss_change = step(ours).item() / step(theirs).item() - 1
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (theirs, ours)]
    # Rounding moves some tokens to other experts, so the gradients agree less than those of one layer do.
    cosine, ratio = torch.cosine_similarity(*gradients, 0).item(), (gradients[1].norm() / gradients[0].norm()).item()
    row = models.take_turns({"bf16": lambda: lambda: step(theirs), "ours": lambda: lambda: step(ours)}, args)
    line = "{ms:.1f} ms  PEFT on bf16 {bf16_ms:.1f} ms  {speedup:.2f}x".format(**row)
    right = cosine > 0.85 and abs(ratio - 1) < 0.05 and abs(loss_change) < models.LOSS_TOLERANCE
    return f"{line}  gradients: cosine {cosine:.3f}, ratio of norms {ratio:.3f}", row | {"right": right}


def random_quantized(name: str, format: str, device: str) -> Any:
    """The floats of the experts would not fit, so the model is quantized on the meta device and then filled."""
    model = models.build(name, device, meta=True)
    moe_mx.quantize_experts(model, format)
    model.to_empty(device=device)
    first: dict[str, Codes] = {}
    for module in filter(is_frozen, model.modules()):
        for projection in projections(module):
            own = codes_of(module, projection)
            if projection in first:
                own.codes.copy_(first[projection].codes.roll(1, 0))
                own.scales.copy_(first[projection].scales.roll(1, 0))
            else:
                w = torch.empty(own.shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
                for target, source in zip(own[:2], Codes.of(w, format)[:2], strict=True):
                    target.copy_(source)
                del w
            first[projection] = own
            getattr(module, projection)._is_hf_initialized = True
        measure_range(module)
    model.initialize_weights()
    return model


def large(name: str, args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    format, length = LARGE[name]
    model = with_lora(random_quantized(name, format, args.device), 8)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3, fused=True)
    tokens, losses = models.random_tokens(model, 1, length if args.device == "cuda" else 16), []

    def step() -> torch.Tensor:
        (loss := models.loss_of(model, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        return loss.detach()

    step(), step()
    ms, peak, count = statistics.mean(models.sustain(step, 0) for _ in range(3)), models.peak_gib(), tokens.numel()
    line = f"{count} tokens  {ms:.0f} ms  {1000 * count / ms:.0f} tokens a second  {peak:.1f} GiB"
    row = {"tokens": count, "ms": ms, "peak_gib": peak, "losses": losses, "right": losses[-1] < losses[0]}
    return f"{line}  loss {losses[0]:.3f} to {losses[-1]:.3f}", row


def main(argv: Sequence[str] | None = None) -> int:
    parser = models.parser_for(__doc__, seconds=0.4)
    parser.add_argument("--parts", nargs="+", choices=("speed", *LARGE), default=("speed", *LARGE))
    parser.add_argument("--rounds", type=int, default=3, help="how often the sides take turns")
    args = parser.parse_args(argv)
    results = models.Results(args)
    for part in args.parts:
        line, row = speed(args) if part == "speed" else large(part, args)
        results.add(f"{part:<15}{line}", row | {"what": part})
        models.free_memory()
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
