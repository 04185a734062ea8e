"""Times the full training of Qwen3-30B-A3B on one GPU, and the optimizer's kernel alone.

The model has its full size and random weights. Its experts are trainable codes, and `TileAdafactor` steps every
parameter in backward. A step is one sequence of a new length, within 5% of the mean, with gradient checkpointing,
transformers' own loss and `loss.item()`. The first count is timed again with torch's fused norm in place of
transformers' own.
"""

import argparse
import contextlib
import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel

import moe_mx
from moe_mx.cli.bench.timing import short_collections
from moe_mx.formats.trainable import TrainableCodes
from scripts.benchmarks import models
from scripts.benchmarks.trainer_step import ATTENTION, RATE

SPREAD = 0.05


def time_kernel(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """One layer's gate_up_proj. Each weight is 6 bytes of traffic."""
    shape = (128, 1536, 2048) if args.device == "cuda" else (2, 128, 128)
    grad = torch.randn(shape, dtype=torch.bfloat16, device=args.device)
    for name, weights in (("codes", TrainableCodes.of(0.02 * grad)), ("bf16", 0.02 * grad)):
        parameter = torch.nn.Parameter(weights)
        parameter.grad, optimizer = grad, moe_mx.TileAdafactor([parameter], RATE)

        def steps(optimizer: Any = optimizer) -> torch.Tensor:
            for _ in range(20):
                optimizer.step()
            return optimizer.skipped_tiles()

        ms = [models.sustain(steps, args.seconds) / 20 for _ in range(2)][1]
        row = {"what": "kernel", "name": name, "ms": ms, "tb_a_second": 6e-9 * grad.numel() / ms}
        yield row | {"right": bool(steps() == 0)}


def random_model(device: str) -> Any:
    model = models.build("qwen3-30b-a3b", device, meta=True)
    moe_mx.quantize_experts(model, trainable=True)
    model.to_empty(device=device).initialize_weights()
    # Large embeddings keep the tokens apart in every layer, so that all experts get work.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=16.0)
    model.gradient_checkpointing_enable()
    return model


@contextlib.contextmanager
def fused_norms(model: Any) -> Iterator[None]:
    norms = [module for module in model.modules() if hasattr(module, "variance_epsilon")]
    for norm in norms:
        options = {"normalized_shape": norm.weight.shape, "weight": norm.weight, "eps": norm.variance_epsilon}
        norm.forward = functools.partial(F.rms_norm, **options)
    yield
    for norm in norms:
        del norm.forward


@short_collections()
def time_steps(model: Any, optimizer: Any, tokens: int, steps: int) -> dict[str, Any]:
    """The longest sequence comes first, to build the kernels and to fill the allocator's cache."""
    most = math.ceil(SPREAD * tokens)
    offsets = [sign * (most - pair * most // steps) for pair in range(1 + steps) for sign in (1, -1)][: 4 + steps]
    experts, times, losses = model.model.layers[-1].mlp.experts.down_proj, [], []
    models.peak_gib()
    before = optimizer.state[experts]["steps"].sum()
    for offset in offsets:
        ids, start = models.random_tokens(model, 1, tokens + offset), time.perf_counter()
        (loss := models.loss_of(model, ids)).backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    speed = sum(tokens + offset for offset in offsets[4:]) / sum(times[4:])
    counts = optimizer.state[experts]["steps"]
    busy = ((counts.sum() - before) / counts.numel() / len(offsets)).item()
    row = {"what": "step", "tokens": tokens, "ms": 1000 * tokens / speed, "tokens_a_second": speed, "busy": busy}
    trained = all(state["steps"].any() for state in optimizer.state.values()) and not optimizer.skipped_tiles()
    return row | {"peak_gib": models.peak_gib(), "loss": losses[-1], "right": trained and math.isfinite(sum(losses))}


@sdpa_kernel(ATTENTION)
def main(argv: Sequence[str] | None = None) -> int:
    parser = models.parser_for(__doc__, seconds=0.3)
    parser.add_argument(
        "--tokens", type=int, nargs="*", default=[4096, 7168, 8192, 9216], help="until one does not fit"
    )
    parser.add_argument("--steps", type=int, default=8, help="that are timed, after 4 that are not (%(default)s)")
    args = parser.parse_args(argv)
    results = models.Results(args)
    for row in time_kernel(args):
        results.add("the update of {name}: {ms:.3f} ms, {tb_a_second:.2f} TB/s".format(**row), row)
    models.free_memory()
    model = random_model(args.device) if args.tokens else torch.nn.Linear(1, 1)
    optimizer = moe_mx.TileAdafactor(model.parameters(), RATE, in_backward=True)
    runs = [(tokens, "own") for tokens in args.tokens]
    for tokens, norms in [*runs[:1], *((tokens, "fused") for tokens in args.tokens[:1]), *runs[1:]]:
        try:
            with fused_norms(model) if norms == "fused" else contextlib.nullcontext():
                row = time_steps(model, optimizer, tokens, args.steps) | {"norms": norms}
        except torch.OutOfMemoryError:
            print(f"{tokens} tokens do not fit")
            break
        line = "{tokens} tokens, {norms} norms: {ms:.0f} ms, {tokens_a_second:.0f} a second, {peak_gib:.1f} GiB"
        results.add((line + ", loss {loss:.2f}, {busy:.0%} of the last layer's experts busy").format(**row), row)
        models.free_memory()
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
