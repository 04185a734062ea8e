"""What the benchmarks of transformers models share: the models, the check of their experts, and the timing."""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from moe_mx.cli.bench.timing import short_collections

Step = Callable[[], Tensor]

# Each model's config at full size, less what is its family's default.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "olmoe-1b-7b": {"model_type": "olmoe", "intermediate_size": 1024},
    "granite-1b-a400m": {"model_type": "granitemoe", "vocab_size": 49152, "num_hidden_layers": 24, "hidden_size": 1024}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 512}
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "mixtral-8x7b": {"model_type": "mixtral"},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
}
# A vocabulary of this size leaves the head its share of the work.
FOUR_LAYERS = {"num_hidden_layers": 4, "vocab_size": 8192}
TOY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "vocab_size": 128, "head_dim": 8}
TOY |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 1}
TOY |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
# Three e4m3 products in a row err by about 6%. No error at all means that nothing was converted.
LEAST_ERROR, MOST_ERROR = 0.005, 0.12
LOSS_TOLERANCE = 0.01


def build(name: str, device: str, *, meta: bool = False, **sizes: Any) -> Any:
    """The same random bf16 weights every time, with `grouped_mm` experts. For the CPU it is a toy."""
    sizes = MODELS[name] | sizes | (TOY if device == "cpu" else {})
    config = transformers.AutoConfig.for_model(**sizes, pad_token_id=None, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device("meta" if meta else device):
        options = {"dtype": torch.bfloat16, "experts_implementation": "grouped_mm"}
        return transformers.AutoModelForCausalLM.from_config(config, **options).train()


def random_tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def first_experts(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """The first experts' output and gradients, on the input that they get.

    Later layers cannot be compared so closely, as a small difference changes their routing.
    """
    experts, calls = next(module for module in model.modules() if hasattr(module, "has_gate")), []
    with experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs)), torch.no_grad():
        model(input_ids=tokens, use_cache=False)
    x, index, weights = calls[0]
    x = x.detach().requires_grad_()
    dy = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))
    inputs = {"x": x} | {name: p for name, p in experts.named_parameters() if p.requires_grad}
    y = experts(x, index, weights)
    results = zip(("y", *inputs), (y.detach(), *torch.autograd.grad(y, list(inputs.values()), dy)), strict=True)
    # Every 61st value reaches each row, and makes a small copy.
    return {name: result.flatten()[::61].float() for name, result in results}


def worst_error(ours: Mapping[str, Tensor], bf16: Mapping[str, Tensor]) -> float:
    return torch.stack([(ours[name] - bf16[name]).norm() / bf16[name].norm() for name in ours]).max().item()


def agree(error: float, loss: float = 1, bf16_loss: float = 1) -> bool:
    return LEAST_ERROR < error < MOST_ERROR and abs(loss / bf16_loss - 1) < LOSS_TOLERANCE


def peak_gib() -> float:
    """Since the last call."""
    if not torch.cuda.is_available():
        return 0.0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / 2**30


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    peak_gib()


@short_collections()
def sustain(step: Step, seconds: float) -> float:
    """Milliseconds a step, over at least `seconds`. Each step's result is read, which waits for the GPU."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not steps:
        step().item()
        steps += 1
    return 1000 * elapsed / steps


def take_turns(sides: Mapping[str, Callable[[], Step]], args: argparse.Namespace) -> dict[str, Any]:
    """Each side makes itself ready and returns its step. A power-limited card is faster in a burst, so it warms up."""
    rounds: dict[str, list[float]] = {side: [] for side in sides}
    peaks = {}
    for _ in range(args.rounds):
        for side, ready in sides.items():
            sustain(step := ready(), args.seconds)
            peak_gib()
            rounds[side].append(sustain(step, args.seconds))
            peaks[side] = peak_gib()
    bf16_ms, ms = map(statistics.mean, rounds.values())
    return {"ms": ms, "bf16_ms": bf16_ms, "speedup": bf16_ms / ms, "rounds": rounds, "peak_gib": peaks}


def parser_for(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=seconds, help="of warm-up, and again of timing (%(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="on the CPU the models are toys")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    return parser


class Results:
    """Prints each result and writes the file at once, so that a run which is cut short leaves what it has measured."""

    def __init__(self, args: argparse.Namespace) -> None:
        if args.device == "cuda" and not torch.cuda.is_available():
            raise SystemExit("there is no GPU; to try the script without one, pass --device cpu")
        card = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
        self.run = {"version": 2, "device": card, "torch": torch.__version__, "transformers": transformers.__version__}
        self.out, self.rows = args.out, []
        print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    def add(self, line: str, row: dict[str, Any]) -> None:
        self.rows.append(row)
        print(line + ("" if row["right"] else "  WRONG"), flush=True)
        if self.out:
            self.out.write_text(json.dumps(self.run | {"results": self.rows}, indent=1) + "\n")

    def status(self) -> int:
        return 0 if all(row["right"] for row in self.rows) else 1
