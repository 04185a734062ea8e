"""A run from start to end, for every recipe: prepare, resume, train, save and plot."""

import argparse
import contextlib
import dataclasses
import datetime
import math
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_mx.config import Config
from moe_mx.errors import UsageError, require
from moe_mx.kernels.registry import kernels_used
from moe_mx.parallel import checkpoint
from moe_mx.parallel.agreement import check_same
from moe_mx.recipes.data.corpus import Corpus, Sequences, Stream
from moe_mx.recipes.data.shards import Shard
from moe_mx.recipes.data.sources import Source, prepare
from moe_mx.recipes.data.tokens import READING, Encoder
from moe_mx.recipes.run import checkpoints, folder
from moe_mx.recipes.run.learner import Learner, Task, split_batch
from moe_mx.recipes.run.loop import take_steps
from moe_mx.recipes.run.options import check_shared_arguments
from moe_mx.recipes.run.plot import NO_MATPLOTLIB, held_out_losses, plot_losses
from moe_mx.recipes.run.ranks import Ranks, start_ranks
from moe_mx.recipes.run.settings import Training, defaults_of
from moe_mx.recipes.run.stopping import stop_requests


@dataclass(frozen=True)
class Recipe:
    name: str
    model: dict[str, Any]  # the settings that say which model this is
    model_defaults: dict[str, Any]  # what those were in a run that did not record them
    training: Training
    mxfp8: Config
    encoder: Encoder
    build: Callable[[Path], Task]  # given the folder
    cut: Callable[[Sequence[Shard], int], Sequences] = Stream  # makes sequences of a length
    # Rank 0 calls this with the folder once it is the run's own. It returns more settings.
    inspect: Callable[[Path], dict[str, Any]] = lambda out: {}


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Turns what a machine or a disk can do to a run into messages."""
    try:
        yield
    except (checkpoint.CheckpointError, OSError) as error:
        raise UsageError(str(error)) from None
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator has no exception of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise UsageError(
            f"out of memory. {error}\nLower --micro-batch-size, or add --set training.recompute=true."
        ) from None


def run_recipe(args: argparse.Namespace, make: Callable[[argparse.Namespace, Ranks], Recipe]) -> int:
    try:
        with plain_messages(), start_ranks(args.device) as ranks, contextlib.ExitStack() as stack:
            recipe = ranks.each(lambda: _checked(make(args, ranks), args, ranks))
            out = args.out or Path("runs", f"{recipe.name}-{args.precision}")
            settings = {"command": args.command, "precision": args.precision} | flat_settings(
                recipe.model, dataclasses.asdict(recipe.training), dataclasses.asdict(recipe.mxfp8)
            )
            options = {"--out": str(out), "--stop-after": args.stop_after, "--epochs": args.epochs}
            try:
                check_same("the command", settings | options)
            except ValueError as error:
                raise UsageError(str(error)) from None
            ranks.first(lambda: stack.enter_context(folder.claim(out)))
            signal = _run(recipe, settings, out, args, ranks)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    return 128 + signal if signal else 0


def flat_settings(model: dict[str, Any], training: dict[str, Any], mxfp8: dict[str, Any]) -> dict[str, Any]:
    tables = {"model": model, "training": training, "mxfp8": mxfp8}
    return {f"{table}.{key}": value for table, values in tables.items() for key, value in values.items()}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _checked(recipe: Recipe, args: argparse.Namespace, ranks: Ranks) -> Recipe:
    check_shared_arguments(args)
    split_batch(recipe.training, ranks.size)
    if ranks.size % (ep := recipe.training.ep):
        raise UsageError(
            f"--ep is {ep}, but must divide the number of ranks, which is {ranks.size}; "
            f"launch with torchrun --nproc-per-node {ep} -m moe_mx {args.command}"
        )
    if recipe.training.probe_every and args.precision == "bf16":
        raise UsageError("--probe-every measures quantization, and --precision bf16 has none; set it to 0")
    if recipe.training.trainable_codes and args.precision == "bf16":
        raise UsageError("--trainable-codes keeps the experts in FP8, and --precision bf16 does not; give one of them")
    if args.wandb and ranks.rank == 0:
        require("--wandb", "wandb")
    return recipe


def _run(recipe: Recipe, settings: dict[str, Any], out: Path, args: argparse.Namespace, ranks: Ranks) -> int:
    """Returns the signal that stopped the run, or 0."""
    run, sources = ranks.first(lambda: _prepare(recipe, settings, out, args, ranks))
    corpus = ranks.each(lambda: _open_corpus(sources, recipe, out))
    training = recipe.training
    if args.epochs:
        steps = math.ceil(args.epochs * corpus.training_sequences / training.batch_size)
        training = dataclasses.replace(training, steps=steps)
    if ranks.first(lambda: folder.is_finished(out, run, training.steps)):
        ranks.say(f"step {training.steps} is already done")
        return 0
    start = ranks.first(lambda: _starting_point(out, run, training.steps))
    run["settings"]["training.steps"] = training.steps
    ranks.say(f"data: {corpus.data}" + (f"\neval data: {corpus.eval_data}" if corpus.eval_data else ""))

    torch.manual_seed(training.seed)
    kernels_used(reset=True)
    if ranks.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    learner = Learner(recipe.build(out), corpus, training, ranks)
    ranks.say(
        f"{recipe.name} in {args.precision} on {run['device']}: {sum(p.numel() for p in learner.parameters):,} "
        f"parameters to train, {corpus.data.tokens:,} tokens of {'data' if args.data else 'Python source'}"
    )
    done = learner.load(start) if start else 0
    ranks.first(
        lambda: checkpoints.check_room(out, training, done, learner.checkpoint_bytes(), learner.task.result_bytes)
    )
    last = min(training.steps, args.stop_after or training.steps)
    if done:
        ranks.say(f"resuming after step {done} of {training.steps}" if done < last else f"step {done} is already done")
    with stop_requests(ranks) as stop_request:
        if done < last:
            ranks.first(lambda: folder.write_run(out, run))
            if signal := take_steps(learner, range(done + 1, last + 1), run, out, args, stop_request):
                ranks.say(f"Stopped, with a checkpoint in {out}. The same command resumes from it.")
                return signal
        if last == training.steps:
            learner.task.finish(sources[0].stops)
    ranks.first(lambda: _summarize(out, args.precision))
    if last == training.steps:
        ranks.first(lambda: folder.update_run(out, finished=last, settings=run["settings"]))
    return 0


def _prepare(
    recipe: Recipe, settings: dict[str, Any], out: Path, args: argparse.Namespace, ranks: Ranks
) -> tuple[dict[str, Any], list[Source]]:
    """Returns what run.json is to hold, and the tokens. Raises if the folder holds another run."""
    earlier = folder.earlier_run(out)
    checkpoints.empty_trash(out)
    run: dict[str, Any] = {
        "id": uuid.uuid4().hex,
        "reading": READING,
        "began": str(datetime.date.today()),
    } | earlier
    before = {}
    if earlier:
        defaults = flat_settings(recipe.model_defaults, defaults_of(Training), defaults_of(Config))
        before = defaults | {"eval_data": None} | earlier["settings"]
    settings = settings | recipe.inspect(out)
    folder.check_continues(out, before, settings)  # before the data, which may take long to read

    recipe.encoder.begin_on(datetime.date.fromisoformat(run["began"]))
    sources = prepare(args.data, args.eval_data, recipe.encoder, out, out / folder.CACHE, run["reading"])
    digests = {"data": sources[0].digest, "eval_data": sources[1].digest if args.eval_data else None}
    for key, source in zip(digests, sources, strict=False):
        if source.reread and before[key] not in (None, source.digest):
            _accept_new_reading(out, key)
            before[key] = source.digest
    settings |= digests
    folder.check_continues(out, before, settings)
    if any(source.reread for source in sources) and not (out / folder.CACHE / "tokens.json").exists():
        run["reading"] = READING
    settings["training.steps"] = before.get("training.steps", 0)  # until --epochs has been counted in steps

    device = device_name(ranks.device)
    if ranks.control is not None:
        device += f", {ranks.size} {torch.distributed.get_backend()} rank{'s' * (ranks.size > 1)}"
    return run | {"settings": settings, "device": device, "torch": torch.__version__}, sources


def _accept_new_reading(out: Path, key: str) -> None:
    """A run knows its data by the tokens alone, so it cannot tell changed files from files that are read better."""
    doubt = f"the {key} has changed, or this release reads it better than the one that began the run in {out}"
    if (out / folder.CACHE / "tokens.json").exists():
        raise UsageError(f"{doubt}. Choose another --out, or delete {out / folder.CACHE} to go on with it as it is now")
    print(f"note: {doubt}. The run goes on with it as it is now")


def _open_corpus(sources: list[Source], recipe: Recipe, out: Path) -> Corpus:
    for path in (out / folder.CACHE, *(shard.path for source in sources for shard in source.shards)):
        if not path.exists():
            raise UsageError(f"rank 0 has {path}, but this one has not; it must be on a file system that all share")
    return Corpus(*(recipe.cut(source.shards, recipe.training.sequence_length) for source in sources))


def _starting_point(out: Path, run: dict[str, Any], steps: int) -> Path | None:
    """The checkpoint to resume from."""
    start, steps_before = checkpoints.latest(out), run["settings"]["training.steps"]
    if not steps_before:
        return start
    saved = checkpoint.read_extra(start)["step"] if start else 0
    if steps < (reached := max(folder.steps_logged(out), saved)):
        raise UsageError(f"--steps is {steps}, but the run in {out} has taken {reached}; choose another --out")
    if saved < run.get("finished", 0):
        raise UsageError(
            f"the run in {out} finished at step {run['finished']}, and has no checkpoint of that step to go on from; "
            "choose another --out"
        )
    if start is None:
        print(f"the run in {out} has no checkpoint, so it starts again")
    if steps != steps_before:
        print(f"the run had {steps_before} steps and now has {steps}; its learning rate follows the new length")
    return start


def _summarize(out: Path, label: str) -> None:
    rows = folder.read_metrics(out / folder.METRICS)
    if not rows:
        return
    summary = f"loss {rows[0]['loss']:.4f} -> {rows[-1]['loss']:.4f}"
    if len(held_out := list(held_out_losses(rows).values())) > 1:
        summary += f", held-out loss {held_out[0]:.4f} -> {held_out[-1]:.4f}"
    print(f"{summary}\nmetrics: {out / folder.METRICS}")
    print(f"plot: {out / folder.PLOT}" if plot_losses({label: [rows]}, out / folder.PLOT) else NO_MATPLOTLIB)
