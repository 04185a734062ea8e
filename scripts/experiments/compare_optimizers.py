"""A paired comparison of trainable codes under `TileAdafactor` with unquantized experts under float32 AdamW.

A byte-level model learns the Python source of torch and transformers under AdamW. Branches go on from there through the
same batches, with every parameter trained and a fresh optimizer. Fine-tuning learns torch's C++ headers from the
finished trunk. Pre-training learns Python from the trunk's first tenth. Whole files are held out.
It fails unless fine-tuning ends within 0.5% of AdamW's held-out loss, each side at its best rate.
"""

import argparse
import dataclasses
import importlib.util
import multiprocessing
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import moe_mx
from moe_mx.recipes.scratch.model import LanguageModel
from moe_mx.recipes.scratch.preset import Shape

SHAPE = Shape(
    layers=4, hidden_size=512, heads=4, kv_heads=2, num_experts=16, top_k=2, intermediate_size=512, balance="loss"
)
TOY = dataclasses.replace(SHAPE, layers=1, hidden_size=32, num_experts=2, intermediate_size=32)
SIDES = "AdamW", "codes"
TRUNK_RATE, WARM_UP, TOLERANCE = 2e-3, 0.05, 0.005
NUDGE = 1e-4  # a branch starts with each weight times 1 + NUDGE x normal noise, so that no two round alike


class Study(NamedTuple):
    text: str
    start: str  # the trunk's weights
    share: float  # of the trunk's steps
    rates: tuple[float, ...]


STUDIES = {
    "pre-training": Study("python", "early", 1.0, (1e-3, 2e-3, 4e-3)),
    "fine-tuning": Study("c++", "late", 0.4, (2e-3, 4e-3, 8e-3)),
}


def text_of(language: str, packages: Sequence[str], pattern: str, sizes: Sequence[int]) -> list[Tensor]:
    """The held-out bytes and the training bytes, from different files. Generated headers are left out."""
    roots = [Path(str(importlib.util.find_spec(name).origin)).parent for name in packages]
    files = sorted(file for root in roots for file in root.rglob(pattern) if file.parent.name != "ops")
    random.Random(0).shuffle(files)
    parts = [bytearray() for _ in sizes]
    for part, size in zip(parts, sizes, strict=True):
        while len(part) < size:
            if not files:
                sys.exit(f"there is too little {language} in {', '.join(packages)}: lower --steps")
            part += files.pop().read_bytes()[: 1 << 15]
    return [torch.frombuffer(part[:size], dtype=torch.uint8) for part, size in zip(parts, sizes, strict=True)]


def batches_of(text: Tensor, args: argparse.Namespace) -> Tensor:
    rows = text.view(-1, args.length + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].unflatten(0, (-1, args.batch))


def loss_of(model: LanguageModel, batch: Tensor) -> Tensor:
    return model(batch[:, :-1].long(), batch[:, 1:].long()) / batch[:, 1:].numel()


def prepared(side: str, weights: dict[str, Tensor], args: argparse.Namespace) -> tuple[LanguageModel, list[Tensor]]:
    """A bf16 model, and what its optimizer steps."""
    with torch.device(args.device):
        model = LanguageModel(args.shape, None if side == "AdamW" else moe_mx.Config()).bfloat16()
    model.load_state_dict(weights)
    if side == "AdamW":
        return model, [weights[name].to(args.device, copy=True) for name, _ in model.named_parameters()]
    moe_mx.quantize_experts(model, trainable=True)
    return model, list(model.parameters())


def train(
    side: str, model: LanguageModel, stepped: list[Tensor], rate: float, batches: Tensor, after: Callable[[int], object]
) -> None:
    """The rate rises for a twentieth of the steps, and then falls to nothing in a straight line."""
    if side == "AdamW":
        optimizer = torch.optim.AdamW(stepped, rate, (0.9, 0.95), weight_decay=0.0, fused=True)
    else:
        optimizer = moe_mx.TileAdafactor(stepped, rate, in_backward=True)
    for step, batch in enumerate(batches):
        done = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        loss_of(model, batch).backward()
        if side == "AdamW":
            for master, parameter in zip(stepped, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad.float(), None
            torch.nn.utils.clip_grad_norm_(stepped, 1.0)
        optimizer.step()
        if side == "AdamW":
            for master, parameter in zip(stepped, model.parameters(), strict=True):
                parameter.detach().copy_(master)
        after(step + 1)


def branch(folder: Path, study: Study, side: str, rate: float, seed: int, args: argparse.Namespace) -> float:
    """Returns the held-out loss."""
    torch.manual_seed(seed)
    weights = torch.load(folder / study.start, args.device, weights_only=True)
    held_out, batches = torch.load(folder / study.text, args.device, weights_only=True)
    model, stepped = prepared(side, {name: w * (1 + NUDGE * torch.randn_like(w)) for name, w in weights.items()}, args)
    train(side, model, stepped, rate, batches[-round(study.share * args.steps) :], lambda step: None)
    with torch.no_grad():
        return torch.stack([loss_of(model, batch).float() for batch in held_out]).mean().item()


def get_ready(device: str) -> None:
    torch.optim.AdamW([torch.zeros(1, device=device)])


def report(name: str, losses: dict[tuple[str, float], list[float]]) -> float:
    """Returns the gap between the sides' best rates."""
    for (side, rate), values in losses.items():
        print(f"{name}, {side} at {rate:g}: {', '.join(f'{value:.4f}' for value in values)}")
    theirs, ours = (min(statistics.mean(losses[key]) for key in losses if key[0] == side) for side in SIDES)
    print(f"{name}: {ours:.4f} against {theirs:.4f}, {ours / theirs - 1:+.2%}", flush=True)
    return ours / theirs - 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help="of the trunk (%(default)s)")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--rates", type=float, nargs="+", help="in place of each study's own")
    parser.add_argument("--seeds", type=int, default=1, help="branches of each side and rate (%(default)s)")
    parser.add_argument("--jobs", type=int, default=12, help="branches at once (%(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="on the CPU the model is a toy")
    args = parser.parse_args(argv)
    if args.steps < 10:
        parser.error(f"--steps is {args.steps}, but must be 10 or more")
    args.shape, args.batch, args.length = (SHAPE, 64, 256) if args.device == "cuda" else (TOY, 2, 16)
    context, size, results = multiprocessing.get_context("spawn"), args.batch * (args.length + 1), {}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(args.jobs, context) as pool:
        for _ in range(args.jobs):
            pool.submit(get_ready, args.device)
        folder, early = Path(scratch), args.steps // 10
        python = text_of("Python", ("torch", "transformers"), "*.py", (32 * size, (early + args.steps) * size))
        headers = text_of("C++", ("torch",), "include/**/*.h", (32 * size, round(0.4 * args.steps) * size))
        for name, text in (("python", python), ("c++", headers)):
            torch.save([batches_of(part, args) for part in text], folder / name)
        torch.manual_seed(0)
        model, masters = prepared("AdamW", LanguageModel(args.shape, None).state_dict(), args)
        names = [name for name, _ in model.named_parameters()]

        def start_branches(step: int) -> None:
            start = {early: "early", args.steps: "late"}.get(step)
            for name, study in STUDIES.items():
                if study.start == start and name in args.studies:
                    torch.save(dict(zip(names, masters, strict=True)), folder / start)
                    results[name] = {
                        (side, rate): [
                            pool.submit(branch, folder, study, side, rate, n, args) for n in range(args.seeds)
                        ]
                        for side in SIDES
                        for rate in args.rates or study.rates
                    }

        batches = batches_of(python[1], args)[: args.steps].to(args.device)
        train("AdamW", model, masters, TRUNK_RATE, batches, start_branches)
        gaps = {
            name: report(name, {key: [each.result() for each in futures] for key, futures in branches.items()})
            for name, branches in results.items()
        }
    return int(not gaps.get("fine-tuning", 0.0) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
