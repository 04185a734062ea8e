"""Where a run's rows go: the progress bar, metrics.jsonl and, on request, wandb."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from moe_mx.errors import UsageError
from moe_mx.kernels.registry import kernels_used
from moe_mx.recipes.run.folder import METRICS, Row, rewind_metrics


def kernel_names() -> list[str]:
    return sorted({choice.kernel.name for choice in kernels_used()})


class Report:
    """Rank 0's log, from the step after `done`."""

    def __init__(self, out: Path, run: dict[str, Any], done: int, use_wandb: bool) -> None:
        self.wandb = _start_wandb(out, run) if use_wandb else None
        rewind_metrics(out / METRICS, done)
        self.file = (out / METRICS).open("a", encoding="utf-8")
        # A log file keeps every redraw of the bar.
        interval = 0.2 if sys.stderr.isatty() else 10
        self.bar = tqdm(total=run["settings"]["training.steps"], initial=done, unit="step", mininterval=interval)
        self.status: dict[str, str] = {}

    def say(self, message: str) -> None:
        self.bar.write(message)
        sys.stdout.flush()

    def write(self, row: Row) -> None:
        row = dict(row)
        if (numerics := row.pop("numerics", None)) is not None:
            self.say(f"numerics at step {row['step']}:\n{numerics}")
            # JSON has no infinity, which is the signal-to-noise ratio of an exact product.
            row |= {key: v if math.isfinite(v) else None for key, v in numerics.as_dict().items()}
        if "expert_load" in row:
            row["expert_load"] = [round(share, 6) for share in row["expert_load"]]
        self.file.write(json.dumps(row) + "\n")
        self.file.flush()
        if self.wandb is not None:
            shares = {f"expert_load/{expert}": share for expert, share in enumerate(row.pop("expert_load", []))}
            self.wandb.log(row | shares)
        self.status |= {"loss": f"{row['loss']:.4f}", "tokens/s": f"{row['tokens_per_second']:,.0f}"}
        if "mfu" in row:
            self.status["MFU"] = f"{row['mfu']:.0%}"
        if "held_out_loss" in row:
            self.status["held-out"] = f"{row['held_out_loss']:.4f}"
        self.bar.set_postfix(self.status, refresh=False)
        self.bar.update()

    def sync(self) -> None:
        """Puts the rows on the disk, so that no checkpoint is ever ahead of them."""
        os.fsync(self.file.fileno())

    def close(self, failed: bool) -> None:
        self.bar.close()
        self.file.close()
        if self.wandb is not None:
            self.wandb.finish(exit_code=int(failed))


def _start_wandb(out: Path, run: dict[str, Any]) -> Any:
    import wandb

    try:
        log = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "moe-mx"),
            name=os.environ.get("WANDB_NAME", out.resolve().name),
            id=run["id"],
            resume="allow",
            dir=out,
            config=run["settings"],
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise UsageError(f"wandb did not start: {error} Set WANDB_MODE=offline to log without an account.") from None
    # wandb's own step cannot go back, as a resumed run's does.
    log.define_metric("*", step_metric="step")
    return log
