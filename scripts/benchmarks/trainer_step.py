"""Times the step that a trainer runs, and its peak memory, beside `experts_implementation="grouped_mm"`.

The model is four bf16 layers of Qwen3-30B-A3B with a vocabulary of 8,192 and random weights. A micro-batch is two
sequences whose length is new each time, within 20% of the mean. A step has gradient checkpointing, clipping, the
optimizer and `loss.item()`. Each side has the GPU to itself, and gets the same batches.

The sides are bf16 and `convert` under AdamW, and under `TileAdafactor`: `convert` (adafactor), trainable codes (codes),
and those with `in_backward=True`, which neither clips nor accumulates.
"""

import argparse
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import moe_mx
from moe_mx.cli.bench.timing import short_collections
from scripts.benchmarks import models

Update = Callable[[], None]  # all that follows the last backward of a step
Batches = list[list[Tensor]]  # each step's micro-batches

POINTS = ("1x2048", "1x4096", "4x4096", "1x16384")
SPREAD = 0.2
RATE = 1e-7  # at which the routing hardly moves, so that all sides get the same work
# cuDNN's attention builds a plan for each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def adamw(model: Any) -> Update:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, RATE, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def tile_adafactor(model: Any, in_backward: bool = False) -> Update:
    parameters = list(model.parameters())
    optimizer = moe_mx.TileAdafactor(parameters, RATE, in_backward=in_backward)

    def update() -> None:
        if not in_backward:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


trainable_codes = partial(moe_mx.quantize_experts, trainable=True)
# For each side: what changes the model, and what then makes its optimizer. The first is the baseline.
SIDES: dict[str, tuple[Callable[[Any], object], Callable[[Any], Update]]] = {
    "bf16": (lambda model: None, adamw),
    "convert": (moe_mx.convert, adamw),
    "adafactor": (moe_mx.convert, tile_adafactor),
    "codes": (trainable_codes, tile_adafactor),
    "in-backward": (trainable_codes, partial(tile_adafactor, in_backward=True)),
}


def batches_of(model: Any, micro_batches: int, tokens: int, steps: int) -> Batches:
    """For an even number of steps. Lengths come in pairs around their mean, and recur only once all are used."""
    mean, count = tokens // 2, steps * micro_batches
    offsets = list(range(1, max(1, int(SPREAD * mean)) + 1))
    random.Random(0).shuffle(offsets)
    lengths = [mean + sign * offsets[pair % len(offsets)] for pair in range(count // 2) for sign in (1, -1)]
    batches = [models.random_tokens(model, 2, length) for length in lengths]
    return [batches[first : first + micro_batches] for first in range(0, count, micro_batches)]


@short_collections()
def train(model: Any, update: Update, batches: Batches) -> tuple[float, float]:
    """Milliseconds a step, and the mean loss."""
    start, total = time.perf_counter(), 0.0
    for step in batches:
        losses = []
        for tokens in step:
            (loss := models.loss_of(model, tokens) / len(step)).backward()
            losses.append(loss.detach())
        update()
        total += sum(losses).item()
    return 1000 * (time.perf_counter() - start) / len(batches), total / len(batches)


def time_side(side: str, shared: dict[Any, Any], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The baseline leaves its batches and its results in `shared`."""
    change, make_update = SIDES[side]
    model = models.build("qwen3-30b-a3b", args.device, **models.FOUR_LAYERS)
    probe = models.random_tokens(model, 2, 256)
    change(model)
    outputs = {name: result.cpu() for name, result in models.first_experts(model, probe).items()}
    error = models.worst_error(outputs, shared.setdefault("outputs", outputs))
    model.gradient_checkpointing_enable()
    update = make_update(model)
    for micro_batches, tokens in args.points:
        if side == "in-backward" and micro_batches > 1:
            continue
        # The longest sequences build the kernels and fill the allocator's cache.
        longest = [[models.random_tokens(model, 2, math.ceil((1 + SPREAD) * tokens / 2))] * micro_batches]
        train(model, update, longest)
        if (point := (micro_batches, tokens)) not in shared:
            steps = 2 * math.ceil(500 * args.seconds / train(model, update, longest)[0] * (1 + SPREAD))
            shared[point] = {"batches": batches_of(model, micro_batches, tokens, 2 * steps)}
        batches = shared[point]["batches"]
        train(model, update, batches[: len(batches) // 2])
        models.peak_gib()
        ms, loss = train(model, update, batches[len(batches) // 2 :])
        bf16_ms, bf16_loss = shared[point].setdefault("bf16", (ms, loss))
        row = {
            "suite": "trainer",
            "side": side,
            "name": f"{side}, {micro_batches} x {tokens}",
            "steps": len(batches) // 2,
        }
        row |= {"ms": ms, "speedup": bf16_ms / ms, "peak_gib": models.peak_gib(), "loss": loss, "error": error}
        yield row | {"right": math.isfinite(loss) if side == "bf16" else models.agree(error, loss, bf16_loss)}


def point_of(text: str) -> tuple[int, int]:
    micro_batches, tokens = map(int, text.split("x"))
    if micro_batches < 1 or tokens < 10:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1x10")
    return micro_batches, tokens


@sdpa_kernel(ATTENTION)
def main(argv: Sequence[str] | None = None) -> int:
    parser, ours = models.parser_for(__doc__, seconds=1.0), list(SIDES)[1:]
    parser.add_argument("--sides", nargs="+", choices=ours, default=ours, help="to time beside bf16")
    parser.add_argument(
        "--points", nargs="+", type=point_of, default=list(map(point_of, POINTS)), metavar="MICRO_BATCHESxTOKENS"
    )
    args = parser.parse_args(argv)
    results, shared = models.Results(args), {}
    for side in ("bf16", *args.sides):
        for row in time_side(side, shared, args):
            line = "{name:<24}{ms:7.1f} ms  {speedup:.2f}x  {peak_gib:5.1f} GiB"
            results.add((line + "  {steps} steps  loss {loss:.4f}  error {error:.1%}").format(**row), row)
        models.free_memory()
    for side in args.sides:
        if speedups := [row["speedup"] for row in results.rows if row["side"] == side]:
            print(f"{side}: worst {min(speedups):.3f}x")
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
