"""The steps of a run, with their log, evaluations and checkpoints."""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.recipes.run import checkpoints, folder
from moe_mx.recipes.run.learner import Learner
from moe_mx.recipes.run.meter import Moment, Reading, Work, peak_flops
from moe_mx.recipes.run.report import Report, kernel_names


def take_steps(
    learner: Learner,
    steps: range,
    run: dict[str, Any],
    out: Path,
    args: argparse.Namespace,
    stop_request: Callable[[], int],
) -> int:
    """Returns the signal that cut the steps short, or 0."""
    training, ranks = learner.training, learner.ranks
    report = ranks.each(lambda: Report(out, run, steps[0] - 1, args.wandb) if ranks.rank == 0 else None)
    peak = peak_flops(ranks.device)
    work = Work(
        training.batch_size * training.sequence_length, learner.task.flops_per_token, peak and peak * ranks.size
    )

    def record(row: folder.Row) -> None:
        numbers = ("loss", "grad_norm", "held_out_loss")
        faults = [f"{key} is {row[key]}" for key in numbers if not math.isfinite(row.get(key, 0))]
        if skipped := row.pop("skipped_tiles", 0):
            faults.append(f"the gradient of {skipped:,} tiles is not finite")
        if faults:
            raise UsageError(
                f"{faults[0]} at step {row['step']}, so the run stops, and no checkpoint holds that step. "
                "A lower --learning-rate may help."
            )
        if report is not None:
            report.write(row)
            if row["step"] == steps[0]:
                folder.write_run(out, run | {"kernels": kernel_names()})
                report.say(f"kernels: {', '.join(kernel_names()) or 'those of torch, with no quantization'}")

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == training.steps)

    failed, signal = True, 0
    try:
        initial = {"initial_held_out_loss": learner.evaluate()} if steps[0] == 1 and training.eval_every else {}
        pending = None
        for step in steps:
            start = Moment(ranks.device) if pending is None else pending.end
            metrics = learner.step(step) | (initial if step == 1 else {})
            reading = Reading(step, work, metrics, start, ranks.device)
            if pending is not None:
                record(pending.row())
            evaluating = due(step, training.eval_every)
            signal = stop_request()
            saving = due(step, training.checkpoint_every) or step == args.stop_after or signal
            # A GPU is kept a step ahead of the log, except where the log has to be complete.
            if ranks.device.type == "cuda" and not (evaluating or saving or step == steps[-1]):
                pending = reading
                continue
            pending = None
            record(reading.row() | ({"held_out_loss": learner.evaluate()} if evaluating else {}))
            if saving:
                if report is not None:
                    report.sync()
                checkpoints.save(out, training.keep_checkpoints, ranks, functools.partial(learner.save, step=step))
            if signal:
                break
        failed = False
    finally:
        if report is not None:
            report.close(failed)
    return signal
