"""Times a training step of transformers MoE models after `convert`, beside `experts_implementation="grouped_mm"`.

    python scripts/bench_transformers.py [--profile] [MODEL ...]

Each model is a few bf16 layers at its real width, with random weights and tokens. Its vocabulary is cut in
proportion, so that the head keeps its share of the work. A step is forward, backward and fused AdamW.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import moe_mx

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "mixtral-8x7b": {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}
TOY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 8}
# A power-limited card is faster in a burst, so each side runs this long before it is timed for as long.
SECONDS = 0.6
ROUNDS = 2


class Reading(NamedTuple):
    step_ms: float
    peak_gib: float
    loss: float


def build(name: str, args: argparse.Namespace) -> Any:
    sizes = MODELS[name] | (TOY if args.toy else {})
    vocabulary = 128 * max(1, round(sizes["vocab_size"] * args.layers / sizes["num_hidden_layers"] / 128))
    config = transformers.AutoConfig.for_model(**sizes | {"num_hidden_layers": args.layers, "vocab_size": vocabulary})
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm", attn_implementation="sdpa"
        )
    return model.train()


def sustain(step: Callable[[], float]) -> float:
    """Milliseconds a step, over at least SECONDS."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        step()
        steps += 1
    return 1000 * elapsed / steps


def measure(step: Callable[[], float], on_gpu: bool) -> Reading:
    loss = step()  # compiles the kernels
    sustain(step)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    return Reading(sustain(step), torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan"), loss)


def print_profile(title: str, step: Callable[[], float], on_gpu: bool) -> None:
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        step()
    rows = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000, event.count, event.key)
        for event in trace.key_averages()
    ]
    print(f"  {title}: {sum(row[0] for row in rows):.1f} ms in kernels")
    for ms, count, key in sorted(rows, reverse=True)[:16]:
        print(f"    {ms:8.2f} ms {count:4} x  {key.replace('at::native::', '')[:150]}")


def compare(name: str, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, on_gpu = build(name, args), args.device == "cuda"
    tokens = torch.randint(model.config.vocab_size, (args.batch, args.length), device=args.device)
    # The sides take turns on one model. At this rate its routing hardly moves, so both get the same work.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

    def step() -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    sides: dict[str, Callable[[Any], object]] = {"grouped_mm": moe_mx.unconvert, "moe_mx": moe_mx.convert}
    readings: dict[str, list[Reading]] = {side: [] for side in sides}
    for _ in range(ROUNDS):
        for side, switch in sides.items():
            switch(model)
            readings[side].append(measure(step, on_gpu))

    print(f"{name}: {args.layers} layers, vocabulary {model.config.vocab_size}, {args.batch} x {args.length} tokens")
    ms = {side: statistics.mean(reading.step_ms for reading in rounds) for side, rounds in readings.items()}
    for side, rounds in readings.items():
        each = ", ".join(f"{reading.step_ms:.1f}" for reading in rounds)
        peak, loss = max(reading.peak_gib for reading in rounds), rounds[0].loss
        print(f"  {side:<11}{ms[side]:8.1f} ms ({each})   peak {peak:.2f} GiB   loss {loss:.4f}")
    print(f"  speedup {ms['grouped_mm'] / ms['moe_mx']:.2f}x", flush=True)
    if args.profile:
        for side, switch in sides.items():
            switch(model)
            print_profile(side, step, on_gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{' or '.join(MODELS)}; default: both")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--profile", action="store_true", help="list each side's slowest kernels")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--toy", action="store_true", help="narrow layers, to try the script without a GPU")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"{', '.join(sorted(unknown))} must be one of {', '.join(MODELS)}")
    if min(args.layers, args.batch, args.length) < 1:
        parser.error("--layers, --batch and --length must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; to try the script without one, pass --device cpu --toy --length 16")
    card = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in args.models or MODELS:
        compare(name, args)
        gc.collect()
    print("kernels:", ", ".join(sorted({choice.kernel.name for choice in moe_mx.kernels_used()})))


if __name__ == "__main__":
    main()
