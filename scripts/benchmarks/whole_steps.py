"""Times a training step of transformers MoE models after `convert`, beside `experts_implementation="grouped_mm"`.

    python -m scripts.benchmarks.whole_steps [--profile] [MODEL ...]
    python -m scripts.benchmarks.whole_steps --everyday --out steps.json

Each model is a few bf16 layers at its real width, with random weights and tokens. Its vocabulary is cut in
proportion, so that the head keeps its share of the work. A step is forward, backward and fused AdamW.

--everyday times small micro-batches: four models of four layers with a vocabulary of 8,192, on 1, 2, 4 and 8
sequences of 1,024 tokens, forward and backward only. It also times `generate` on the first model.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import moe_mx
from moe_mx.cli.bench.timing import short_collections

Step = Callable[[], Tensor]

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
    "olmoe-1b-7b": {
        "model_type": "olmoe",
        "vocab_size": 50304,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 1024,
        "num_experts": 64,
        "num_experts_per_tok": 8,
    },
    "granite-1b-a400m": {
        "model_type": "granitemoe",
        "vocab_size": 49152,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
}
TOY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 8}
TOY |= {"num_attention_heads": 8, "num_key_value_heads": 8}
TOY_EXPERTS = 8
EVERYDAY = {
    "models": ["qwen3-30b-a3b", "olmoe-1b-7b", "granite-1b-a400m", "gpt-oss-20b"],
    "layers": 4,
    "vocabulary": 8192,
    "batch": [1, 2, 4, 8],
    "length": 1024,
    "no_optimizer": True,
    "generate": 32,
}
SIDES: dict[str, Callable[[Any], object]] = {"grouped_mm": moe_mx.unconvert, "moe_mx": moe_mx.convert}
PROMPTS, PROMPT_LENGTH = 16, 32
# Three e4m3 products in a row err by about 6%. No error at all means that nothing was converted.
LEAST_ERROR, MOST_ERROR = 0.005, 0.12
LOSS_TOLERANCE = 0.01


def build(name: str, args: argparse.Namespace) -> Any:
    sizes = dict(MODELS[name])
    if args.toy:
        sizes |= TOY | {key: TOY_EXPERTS for key in ("num_experts", "num_local_experts") if key in sizes}
    share = 128 * max(1, round(sizes["vocab_size"] * args.layers / sizes["num_hidden_layers"] / 128))
    sizes |= {"num_hidden_layers": args.layers, "vocab_size": args.vocabulary or share}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(**sizes)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    return model.train()


def experts_error(model: Any, tokens: Tensor) -> float:
    """The worst difference between the sides in the first experts' output and gradients, on the input they get.

    Later layers cannot be compared so closely, as a small difference changes their routing.
    """
    experts, calls = next(module for module in model.modules() if hasattr(module, "has_gate")), []
    with experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)), torch.no_grad():
        model(input_ids=tokens, use_cache=False)
    x, index, weights = calls[0]
    x, dy, results = x.detach().requires_grad_(), torch.randn_like(x), []
    for switch in SIDES.values():
        switch(model)
        y = experts(x, index, weights)
        results.append((y.detach(), *torch.autograd.grad(y, (x, *experts.parameters()), dy)))
    errors = [(ours.float() - bf16).norm() / bf16.float().norm() for bf16, ours in zip(*results, strict=True)]
    return torch.stack(errors).max().item()


@short_collections()
def sustain(step: Step, seconds: float) -> float:
    """Milliseconds a step, over at least `seconds`. Each step's result is read, which waits for the GPU."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not steps:
        step().item()
        steps += 1
    return 1000 * elapsed / steps


def compare(model: Any, step: Step, args: argparse.Namespace) -> dict[str, Any]:
    """The sides take turns on one model. A power-limited card is faster in a burst, so each warms up first."""
    on_gpu = args.device == "cuda"
    sides: dict[str, dict[str, Any]] = {side: {"rounds": []} for side in SIDES}
    for _ in range(args.rounds):
        for side, switch in SIDES.items():
            switch(model)
            sustain(step, args.seconds)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            sides[side]["rounds"].append(sustain(step, args.seconds))
            sides[side]["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0
    bf16_ms, ms = (statistics.mean(side["rounds"]) for side in sides.values())
    return {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "sides": sides}


def print_profile(title: str, step: Step, on_gpu: bool) -> None:
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        step()
    rows = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000, event.count, event.key)
        for event in trace.key_averages()
    ]
    print(f"  {title}: {sum(row[0] for row in rows):.1f} ms in kernels")
    for ms, count, key in sorted(rows, reverse=True)[:16]:
        print(f"    {ms:8.2f} ms {count:4} x  {key.replace('at::native::', '')[:150]}")


def time_training(model: Any, batch: int, args: argparse.Namespace) -> dict[str, Any]:
    tokens = torch.randint(model.config.vocab_size, (batch, args.length), device=args.device)
    # At this rate the model's routing hardly moves, so both sides get the same work.
    optimizer = None if args.no_optimizer else torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
        return loss.detach()

    error, losses = experts_error(model, tokens), []
    for switch in SIDES.values():
        switch(model)
        losses.append(step().item())
    result = {"what": "step", "tokens": tokens.numel(), "error": error, "losses": losses} | compare(model, step, args)
    if args.profile:
        for side, switch in SIDES.items():
            switch(model)
            print_profile(side, step, args.device == "cuda")
    return result | {"right": LEAST_ERROR < error < MOST_ERROR and abs(losses[1] / losses[0] - 1) < LOSS_TOLERANCE}


def time_generation(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    prompts = torch.randint(model.config.vocab_size, (PROMPTS, PROMPT_LENGTH), device=args.device)
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": args.generate, "do_sample": False}
    error = experts_error(model.eval(), prompts[:, :1])  # as few tokens as a decoding step has
    result = compare(model, lambda: model.generate(prompts, **options)[0, -1], args)
    return {"what": "generate", "tokens": PROMPTS, "error": error, "right": LEAST_ERROR < error < MOST_ERROR} | result


def time_model(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    model = build(name, args)
    print(f"{name}: {args.layers} layers, vocabulary {model.config.vocab_size}, sequences of {args.length} tokens")
    for batch in args.batch:
        yield {"model": name} | time_training(model, batch, args)
    if args.generate and name == args.models[0]:
        yield {"model": name} | time_generation(model, args)


def describe(result: dict[str, Any]) -> str:
    line = f"  {result['what']:<9}{result['tokens']:6} tokens  {result['speedup']:5.2f}x"
    for side, figures in result["sides"].items():
        line += f"  {side} {', '.join(f'{ms:.1f}' for ms in figures['rounds'])} ms, {figures['peak_gib']:.2f} GiB"
    losses = "  loss {:.4f}, {:.4f}".format(*result["losses"]) if "losses" in result else ""
    return f"{line}  error {result['error']:.1%}{losses}" + ("" if result["right"] else "  WRONG")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", default=list(MODELS)[:2], help=f"any of {', '.join(MODELS)}")
    add("--everyday", action="store_true", help="change the defaults as described above")
    add("--layers", type=int, default=3)
    add("--vocabulary", type=int)
    add("--batch", type=lambda text: [int(part) for part in text.split(",")], default=[4], help="such as 4, or 1,2,4")
    add("--length", type=int, default=4096)
    add("--no-optimizer", action="store_true", help="time forward and backward only")
    add("--generate", type=int, default=0, metavar="TOKENS", help=f"also generate for {PROMPTS} prompts")
    add("--seconds", type=float, default=0.6, help="how long to warm up, and then to time, each side in each round")
    add("--rounds", type=int, default=2, help="how often the sides take turns")
    add("--profile", action="store_true", help="list each side's slowest kernels")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--toy", action="store_true", help="narrow layers, to try the script without a GPU")
    add("--out", type=Path, help="a JSON file for the results")
    if parser.parse_args().everyday:
        parser.set_defaults(**EVERYDAY)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"{', '.join(sorted(unknown))} must be one of {', '.join(MODELS)}")
    if min(args.layers, *args.batch, args.length, args.rounds) < 1:
        parser.error("--layers, --batch, --length and --rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; to try the script without one, pass --device cpu --toy --length 16")
    return args


def main() -> int:
    args, results = parse(), []
    card = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    run = {"version": 1, "device": card, "torch": torch.__version__, "transformers": transformers.__version__}
    print(f"{card}, torch {run['torch']}, transformers {run['transformers']}")
    for name in args.models:
        for result in time_model(name, args):
            results.append(result)
            print(describe(result), flush=True)
            if args.out:
                args.out.write_text(json.dumps(run | {"results": results}, indent=1) + "\n")
        gc.collect()
    speedups = [result["speedup"] for result in results if result["what"] == "step"]
    print(f"steps: worst {min(speedups):.3f}x, geometric mean {statistics.geometric_mean(speedups):.3f}x")
    print("kernels:", ", ".join(sorted({choice.kernel.name for choice in moe_mx.kernels_used()})))
    return 0 if all(result["right"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
