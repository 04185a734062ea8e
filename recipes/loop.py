"""A run from start to end, for every recipe: prepare, resume, train, evaluate, save and plot."""

import argparse
import contextlib
import dataclasses
import math
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.kernels.registry import KernelUnavailable, kernels_used
from moe_mx.parallel import checkpoint
from moe_mx.parallel.agreement import check_same
from moe_mx.recipes import folder
from moe_mx.recipes.corpus import Corpus, Encoder, tokenize
from moe_mx.recipes.learner import Learner, Task, split_batch
from moe_mx.recipes.meter import Moment, Reading
from moe_mx.recipes.plot import NO_MATPLOTLIB, held_out_losses, plot_losses
from moe_mx.recipes.preset import Training
from moe_mx.recipes.ranks import Ranks, start_ranks
from moe_mx.recipes.report import Report, check_wandb, kernel_names
from moe_mx.recipes.text import find_files, standard_library


@dataclass(frozen=True)
class Recipe:
    name: str
    model: dict[str, Any]  # the settings that say which model this is
    training: Training
    mxfp8: Config
    encoder: Encoder
    build: Callable[[], Task]


def run_recipe(args: argparse.Namespace, make: Callable[[argparse.Namespace, Ranks], Recipe]) -> int:
    try:
        with start_ranks(args.device) as ranks, contextlib.ExitStack() as stack:
            recipe = ranks.each(lambda: _checked(make(args, ranks), args, ranks))
            out = args.out or Path("runs", f"{recipe.name}-{args.precision}")
            settings = _settings(recipe, args)
            try:
                check_same("the command", settings | {"--out": str(out), "--stop-after": args.stop_after})
            except ValueError as error:
                raise UsageError(str(error)) from None
            ranks.first(lambda: stack.enter_context(folder.claim(out)))
            _run(recipe, settings, out, args, ranks)
    except (KernelUnavailable, checkpoint.CheckpointError, OSError) as error:
        raise UsageError(str(error)) from None
    except torch.OutOfMemoryError as error:
        raise UsageError(f"{error}\nLower --micro-batch-size, or add --set training.recompute=true.") from None
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


def _checked(recipe: Recipe, args: argparse.Namespace, ranks: Ranks) -> Recipe:
    split_batch(recipe.training, ranks.size)
    if ranks.size % (ep := recipe.training.ep):
        raise UsageError(
            f"--ep is {ep}, but must divide the number of ranks, which is {ranks.size}; "
            f"launch with torchrun --nproc-per-node {ep} -m moe_mx {args.command}"
        )
    if args.stop_after is not None and args.stop_after < 1:
        raise UsageError(f"--stop-after is {args.stop_after}, but must be 1 or more")
    if recipe.training.probe_every and args.precision == "bf16":
        raise UsageError("--probe-every measures quantization, and --precision bf16 has none; set it to 0")
    if args.wandb and ranks.rank == 0:
        check_wandb()
    return recipe


def _settings(recipe: Recipe, args: argparse.Namespace) -> dict[str, Any]:
    tables = {"training": dataclasses.asdict(recipe.training), "mxfp8": dataclasses.asdict(recipe.mxfp8)}
    flat = {
        f"{table}.{key}": v for table, values in ({"model": recipe.model} | tables).items() for key, v in values.items()
    }
    return {"command": args.command, "precision": args.precision} | flat


def _run(recipe: Recipe, settings: dict[str, Any], out: Path, args: argparse.Namespace, ranks: Ranks) -> None:
    training = recipe.training

    def read_data() -> str:
        files = find_files(args.data, out) if args.data else standard_library()
        return tokenize(files, recipe.encoder, out / folder.TOKENS)

    settings = settings | {"data": ranks.first(read_data)[:16]}
    corpus = ranks.each(lambda: _open_corpus(out, recipe))
    run = ranks.first(lambda: _plan(out, settings, ranks))
    torch.manual_seed(training.seed)
    kernels_used(reset=True)
    if ranks.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    task = recipe.build()
    learner = Learner(task, corpus, training, ranks)
    ranks.say(
        f"{recipe.name} in {args.precision} on {run['device']}: {sum(p.numel() for p in learner.parameters):,} "
        f"parameters to train, {corpus.tokens:,} tokens of {'text' if args.data else 'the Python standard library'}"
    )
    done = learner.load(out / folder.CHECKPOINT) if checkpoint.exists(out / folder.CHECKPOINT) else 0
    last = min(training.steps, args.stop_after or training.steps)
    if done:
        ranks.say(f"resuming after step {done} of {training.steps}" if done < last else f"step {done} is already done")
    if done < last:
        ranks.first(lambda: folder.write_run(out, run))
        _train(learner, range(done + 1, last + 1), run, out, args.wandb)
    if last == training.steps:
        task.finish(out)
    if ranks.rank == 0:
        _summarize(out, args.precision)


def _open_corpus(out: Path, recipe: Recipe) -> Corpus:
    if not (out / folder.TOKENS).exists():
        raise UsageError(f"{out} is not the folder that rank 0 writes; --out must be on a file system that all share")
    return Corpus(out / folder.TOKENS, recipe.encoder.dtype, recipe.training.sequence_length)


def _plan(out: Path, settings: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """What run.json is to hold."""
    earlier = folder.check_continues(out, settings)
    steps = settings["training.steps"]
    if earlier and not checkpoint.exists(out / folder.CHECKPOINT):
        print(f"the run in {out} has no checkpoint, so it starts again")
    if earlier and steps != (steps_before := earlier["settings"]["training.steps"]):
        if steps < (reached := max((row["step"] for row in folder.read_metrics(out / folder.METRICS)), default=0)):
            raise UsageError(f"--steps is {steps}, but the run in {out} has taken {reached}; choose another --out")
        print(f"the run had {steps_before} steps and now has {steps}; its learning rate follows the new length")
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "CPU"
    if ranks.control is not None:
        device += f", {ranks.size} {torch.distributed.get_backend()} rank{'s' * (ranks.size > 1)}"
    return {
        "id": earlier.get("id", uuid.uuid4().hex),
        "settings": settings,
        "device": device,
        "torch": torch.__version__,
    }


def _train(learner: Learner, steps: range, run: dict[str, Any], out: Path, use_wandb: bool) -> None:
    training, ranks = learner.training, learner.ranks
    report = ranks.each(lambda: Report(out, run, steps[0] - 1, use_wandb) if ranks.rank == 0 else None)

    def record(row: folder.Row) -> None:
        for key in ("loss", "grad_norm", "held_out_loss"):
            if not math.isfinite(row.get(key, 0)):
                raise UsageError(
                    f"{key} is {row[key]} at step {row['step']}, so the run stops, and no checkpoint holds that step. "
                    "A lower --learning-rate may help."
                )
        if report is not None:
            report.write(row)
            if row["step"] == steps[0]:
                folder.write_run(out, run | {"kernels": kernel_names()})
                report.say(f"kernels: {', '.join(kernel_names()) or 'those of torch, with no quantization'}")

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == training.steps)

    failed = True
    try:
        initial = {"initial_held_out_loss": learner.evaluate()} if steps[0] == 1 and training.eval_every else {}
        pending = None
        for step in steps:
            start = Moment(ranks.device) if pending is None else pending.end
            metrics = learner.step(step) | (initial if step == 1 else {})
            reading = Reading(step, training.batch_size * training.sequence_length, metrics, start, ranks.device)
            if pending is not None:
                record(pending.row())
            evaluating = due(step, training.eval_every)
            saving = due(step, training.checkpoint_every) or step == steps[-1] < training.steps
            # A GPU is kept a step ahead of the log, except where the log has to be complete.
            if ranks.device.type == "cuda" and not (evaluating or saving or step == steps[-1]):
                pending = reading
                continue
            pending = None
            record(reading.row() | ({"held_out_loss": learner.evaluate()} if evaluating else {}))
            if saving:
                if report is not None:
                    report.sync()
                learner.save(out / folder.CHECKPOINT, step)
        failed = False
    finally:
        if report is not None:
            report.close(failed)


def _summarize(out: Path, label: str) -> None:
    rows = folder.read_metrics(out / folder.METRICS)
    if not rows:
        return
    summary = f"loss {rows[0]['loss']:.4f} -> {rows[-1]['loss']:.4f}"
    if len(held_out := list(held_out_losses(rows).values())) > 1:
        summary += f", held-out loss {held_out[0]:.4f} -> {held_out[-1]:.4f}"
    print(f"{summary}\nmetrics: {out / folder.METRICS}")
    print(f"plot: {out / folder.PLOT}" if plot_losses({label: [rows]}, out / folder.PLOT) else NO_MATPLOTLIB)
