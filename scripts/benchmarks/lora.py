"""LoRA on quantized experts: its speed beside PEFT on bf16, and the memory and speed of two large models.

    python -m scripts.benchmarks.lora [--profile] [speed] [qwen3-30b-a3b] [gpt-oss-120b]

speed: forward and backward of four Qwen3-30B-A3B layers with a vocabulary of 8,192, on 4 x 1,024 tokens, with rank-16
    adapters on the experts. The other side is PEFT on `experts_implementation="grouped_mm"`.
A model: a whole step at full size, with gradient checkpointing, rank-8 adapters on all experts and fused AdamW.
Weights and tokens are random.
"""

import argparse
import copy
import gc
import statistics
import sys
import traceback
from typing import Any

import peft
import torch
import transformers

import moe_mx
from moe_mx.formats.codes import Codes
from moe_mx.nn.frozen import codes_of, is_frozen, measure_range, projections
from scripts.benchmarks.whole_steps import MODELS, Step, print_profile, sustain

QWEN3 = MODELS["qwen3-30b-a3b"]
# name: the config, the experts' format and the length of the one sequence. gpt-oss's defaults are those of the 120b.
LARGE = {"qwen3-30b-a3b": (QWEN3, "e4m3", 4096), "gpt-oss-120b": ({"model_type": "gpt_oss"}, "e2m1", 1024)}
TOY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "vocab_size": 128, "head_dim": 8}
TOY |= {"num_hidden_layers": 2, "num_experts": 8, "num_local_experts": 8}


def build(sizes: dict[str, Any], device: str, **options: Any) -> Any:
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


def with_lora(model: Any, rank: int) -> Any:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=[], target_parameters=targets)
    with torch.device(model.device):
        return peft.get_peft_model(model, config).train()


def speed(args: argparse.Namespace) -> None:
    sizes = QWEN3 | {"num_hidden_layers": 4, "vocab_size": 8192} | (TOY if args.toy else {})
    theirs = with_lora(build(sizes, args.device, experts_implementation="grouped_mm"), 16)
    for name, parameter in theirs.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    ours = copy.deepcopy(theirs)
    moe_mx.quantize_experts(ours)
    tokens = torch.randint(sizes["vocab_size"], (4, 8 if args.toy else 1024), device=args.device)

    def step_of(model: Any) -> Step:
        def step() -> torch.Tensor:
            model.zero_grad()
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            return loss.detach()

        return step

    steps = {"PEFT on bf16": step_of(theirs), "moe_mx": step_of(ours)}
    losses = [step().item() for step in steps.values()]
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (theirs, ours)]
    # Rounding moves some tokens to other experts, so the gradients agree less than those of one layer do.
    cosine, ratio = torch.cosine_similarity(*gradients, 0).item(), (gradients[1].norm() / gradients[0].norm()).item()
    times: dict[str, list[float]] = {side: [] for side in steps}
    for _ in range(3):
        for side, step in steps.items():
            sustain(step, 0.3)  # a power-limited card is faster in a burst
            times[side].append(sustain(step, 0.5))
    ms = [statistics.mean(rounds) for rounds in times.values()]
    for (side, rounds), mean, loss in zip(times.items(), ms, losses, strict=True):
        print(f"  {side:<13}{mean:7.1f} ms ({', '.join(f'{x:.1f}' for x in rounds)})   loss {loss:.4f}")
    print(f"  speedup {ms[0] / ms[1]:.2f}x; gradients: cosine {cosine:.3f}, ratio of norms {ratio:.3f}", flush=True)
    if args.profile:
        print_profile("moe_mx", steps["moe_mx"], not args.toy)
    assert cosine > 0.85 and abs(ratio - 1) < 0.05 and abs(losses[1] / losses[0] - 1) < 0.01


def random_quantized(sizes: dict[str, Any], format: str, device: str) -> Any:
    """The floats of the experts would not fit, so the model is quantized on the meta device and then filled."""
    model = build(sizes, "meta")
    moe_mx.quantize_experts(model, format)
    model.to_empty(device=device)
    first: dict[str, Codes] = {}
    for module in filter(is_frozen, model.modules()):
        for name in projections(module):
            own = codes_of(module, name)
            if name in first:
                own.codes.copy_(first[name].codes.roll(1, 0))
                own.scales.copy_(first[name].scales.roll(1, 0))
            else:
                w = torch.empty(own.shape, dtype=torch.bfloat16, device=device).normal_(std=0.02)
                for target, source in zip(own[:2], Codes.of(w, format)[:2], strict=True):
                    target.copy_(source)
                del w
            first[name] = own
            getattr(module, name)._is_hf_initialized = True
        measure_range(module)
    model.initialize_weights()
    return model


def large(name: str, args: argparse.Namespace) -> None:
    sizes, format, length = LARGE[name]
    sizes, length = (sizes | TOY, 16) if args.toy else (sizes, length)
    model = with_lora(random_quantized(sizes, format, args.device), 8)
    model.gradient_checkpointing_enable()
    adapters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-3, fused=True)
    tokens, losses = torch.randint(model.config.vocab_size, (1, length), device=args.device), []

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        return loss.detach()

    step(), step()
    seconds = statistics.mean(sustain(step, 0) for _ in range(3)) / 1000
    peak, reserved = (f() / 2**30 for f in (torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved))
    print(f"  {length} tokens, {sum(p.numel() for p in adapters) / 1e6:.0f}M adapter weights, experts in {format}")
    print(f"  {seconds:.3f} s a step, {length / seconds:.0f} tokens/s; peak {peak:.1f} GiB ({reserved:.1f} reserved)")
    print(f"  loss {' '.join(f'{loss:.3f}' for loss in losses)}", flush=True)
    if args.profile:
        print_profile(name, step, not args.toy)
    assert losses[-1] < losses[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"speed, {' or '.join(LARGE)}; default: all")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="on the CPU the models are toys")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"speed", *LARGE}:
        parser.error(f"{', '.join(sorted(unknown))} must be one of speed, {', '.join(LARGE)}")
    args.toy = args.device == "cpu"
    if not args.toy and not torch.cuda.is_available():
        parser.error("there is no GPU; to try the script without one, pass --device cpu")
    card = "CPU" if args.toy else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, peft {peft.__version__}")
    failed = False
    for part in args.parts or ("speed", *LARGE):
        print(part, flush=True)
        torch.manual_seed(0)
        try:
            speed(args) if part == "speed" else large(part, args)
        except (AssertionError, torch.OutOfMemoryError):
            traceback.print_exc()
            failed = True
        gc.collect()
        if not args.toy:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    print("kernels:", ", ".join(sorted({choice.kernel.name for choice in moe_mx.kernels_used()})))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
