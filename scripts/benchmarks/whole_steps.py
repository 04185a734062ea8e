"""Times forward and backward of transformers MoE models after `convert`, beside `experts_implementation="grouped_mm"`.

Each model is four bf16 layers at its real width, with a vocabulary of 8,192 and random weights and tokens. A step is
on sequences of 1,024 tokens, with no optimizer. `generate` is timed on the first model.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

import moe_mx
from scripts.benchmarks import models

DEFAULT_MODELS = ("qwen3-30b-a3b", "olmoe-1b-7b", "granite-1b-a400m", "gpt-oss-20b")
SIDES = {"bf16": moe_mx.unconvert, "convert": moe_mx.convert}
PROMPTS = 16


def compare(model: Any, step: models.Step, tokens: Tensor, args: argparse.Namespace) -> dict[str, Any]:
    """The sides take turns on one model."""

    def ready(side: str) -> models.Step:
        SIDES[side](model)
        return step

    outputs, losses = [], []
    for side in SIDES:
        ready(side)
        outputs.append(models.first_experts(model, tokens))
        losses.append(step().item() if model.training else 1)
    error = models.worst_error(outputs.pop(), outputs.pop())
    timed = models.take_turns({side: lambda side=side: ready(side) for side in SIDES}, args)
    return timed | {"tokens": tokens.numel(), "error": error, "right": models.agree(error, *reversed(losses))}


def time_model(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    model = models.build(name, args.device, **models.FOUR_LAYERS)
    length, new_tokens = (1024, 32) if args.device == "cuda" else (32, 2)

    def step() -> Tensor:
        (loss := models.loss_of(model, tokens)).backward()
        model.zero_grad()
        return loss.detach()

    for batch in args.batch:
        tokens = models.random_tokens(model, batch, length)
        yield {"what": "step"} | compare(model, step, tokens, args)
    if name == args.models[0]:
        prompts = models.random_tokens(model.eval(), PROMPTS, 32)
        options = {"attention_mask": prompts.new_ones(prompts.shape), "max_new_tokens": new_tokens, "do_sample": False}
        # The experts are checked on as few tokens as a decoding step has.
        figures = compare(model, lambda: model.generate(prompts, **options)[0, -1], prompts[:, :1], args)
        yield {"what": "generate"} | figures


def main(argv: Sequence[str] | None = None) -> int:
    parser = models.parser_for(__doc__, seconds=0.25)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=DEFAULT_MODELS)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 2, 4, 8], help="sequences in a micro-batch")
    parser.add_argument("--rounds", type=int, default=4, help="how often the sides take turns")
    args = parser.parse_args(argv)
    results = models.Results(args)
    for name in args.models:
        for row in time_model(name, args):
            line = f"{name:<18}{row['what']:<9}{row['tokens']:5} tokens {row['ms']:7.1f} ms  bf16 {row['bf16_ms']:7.1f}"
            peaks = ", ".join(f"{side} {gib:.1f}" for side, gib in row["peak_gib"].items())
            results.add(f"{line}  {row['speedup']:.2f}x  GiB: {peaks}  error {row['error']:.1%}", row | {"model": name})
        models.free_memory()
    speedups = [row["speedup"] for row in results.rows if row["what"] == "step"]
    print(f"steps: worst {min(speedups):.3f}x, geometric mean {statistics.geometric_mean(speedups):.3f}x")
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
