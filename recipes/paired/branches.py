"""The runs of a paired comparison: a bf16 trunk, and branches that go on from it through the same batches."""

import dataclasses
import gc
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.formats.tensor import quantize
from moe_mx.kernels.registry import kernels_used
from moe_mx.nn.baseline import Bf16Experts, bf16_experts
from moe_mx.parallel import checkpoint
from moe_mx.recipes.data.corpus import Corpus, Stream
from moe_mx.recipes.data.sources import Source
from moe_mx.recipes.paired import gaps
from moe_mx.recipes.run.learner import Learner
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.report import kernel_names
from moe_mx.recipes.scratch.preset import Preset
from moe_mx.recipes.scratch.train import build

NUDGE = 1e-4  # A branch starts with each weight times 1 + NUDGE x normal noise, so that no two round alike.
POINTS = 20  # stretches of steps, for each of which a branch logs its mean training loss


class ControlExperts(Bf16Experts):
    """Harm that a comparison must be able to see: weights rounded to MXFP4, with a straight-through gradient."""

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = (
            quantize(w, format="e2m1").dequantize(w.dtype) + (w - w.detach())
            for w in (self.gate_up_proj, self.down_proj)
        )
        return bf16_experts(hidden, top_k_index, top_k_weights, gate_up, down)


@dataclass(frozen=True)
class Branch:
    name: str
    seed: int
    config: Config | None  # None for bf16


@dataclass(frozen=True)
class Study:
    preset: Preset
    sources: list[Source]
    trunk_steps: int
    trunk: Path  # its checkpoint
    log: Path
    ranks: Ranks

    @staticmethod
    def get_ready(ranks: Ranks) -> None:
        """Does what takes a new process seconds: its imports, and opening the device."""
        torch.optim.AdamW([torch.zeros(1, device=ranks.device)])

    def corpus(self) -> Corpus:
        return Corpus(*(Stream(source.shards, self.preset.training.sequence_length) for source in self.sources))

    def grow_trunk(self) -> None:
        began, learner = time.monotonic(), self._learner(None)
        with tqdm(total=self.trunk_steps, desc="trunk", unit="step", leave=False, disable=None) as bar:
            losses = [_mean_loss(learner, steps, bar) for steps in _stretches(0, self.trunk_steps)]
        learner.save(self.trunk, self.trunk_steps)
        print(f"trunk: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {time.monotonic() - began:.0f} s", flush=True)

    def grow(self, branch: Branch) -> str:
        """Logs as it goes, and returns a line for the user."""
        began, learner, last = time.monotonic(), self._learner(branch.config), self.preset.training.steps
        kernels_used(reset=True)
        if branch.name == gaps.CONTROL:
            for module in learner.task.model.modules():
                if isinstance(module, Bf16Experts):
                    module.__class__ = ControlExperts
        self._branch_off(learner, torch.Generator(self.ranks.device).manual_seed(branch.seed))
        row = {"branch": branch.name, "seed": branch.seed}
        with tqdm(total=last - self.trunk_steps, desc=branch.name, unit="step", leave=False, disable=None) as bar:
            for steps in _stretches(self.trunk_steps, last):
                loss = _mean_loss(learner, steps, bar)
                gaps.append(self.log, row | {"step": steps[-1], "loss": loss, "seconds": time.monotonic() - began})
        loss = learner.evaluate()
        gaps.append(self.log, row | {"held_out_loss": loss, "kernels": kernel_names()})
        return f"{branch.name}, seed {branch.seed}: held-out loss {loss:.5f}, {time.monotonic() - began:.0f} s"

    @torch.no_grad()
    def _branch_off(self, learner: Learner, noise: torch.Generator) -> None:
        """Trainable codes take the trunk's weights alone, as their optimizer has no use for AdamW's state."""
        trained, state = set(learner.parameters), dict(learner.state)
        if learner.training.trainable_codes:
            state |= {name: torch.empty(x.shape, device=x.device) for name, x in state.items() if x in trained}
            checkpoint.load(self.trunk, state)
        else:
            learner.load(self.trunk)
        for name, weight in learner.state.items():
            if weight in trained:
                weight.copy_(state[name] * torch.empty_like(state[name]).normal_(1, NUDGE, generator=noise))
        learner.publish()

    def _learner(self, config: Config | None) -> Learner:
        free_memory()
        codes = self.preset.training.trainable_codes and config is not None
        training = dataclasses.replace(self.preset.training, probe_every=0, trainable_codes=codes)
        preset = Preset(self.preset.model, training, config or self.preset.mxfp8)
        torch.manual_seed(training.seed)
        return Learner(build(preset, "mxfp8" if config else "bf16", self.ranks), self.corpus(), training, self.ranks)


def free_memory() -> None:
    """A model's hooks refer to it, so only the garbage collector frees the one before."""
    gc.collect()
    torch.cuda.empty_cache()


def _stretches(done: int, last: int) -> list[range]:
    size = math.ceil((last - done) / POINTS)
    return [range(first, min(first + size, last + 1)) for first in range(done + 1, last + 1, size)]


def _mean_loss(learner: Learner, steps: range, bar: tqdm) -> float:
    losses = []
    for step in steps:
        losses.append(learner.step(step)["loss"])
        bar.update()
    if not math.isfinite(loss := torch.stack(losses).mean().item()):
        raise UsageError(f"the loss is {loss} by step {steps[-1]}; a lower --learning-rate may help")
    return loss
