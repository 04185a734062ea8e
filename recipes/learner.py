"""A model with its optimizer and data: what one step of training is, and one evaluation."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_mx
from moe_mx import parallel
from moe_mx.errors import UsageError
from moe_mx.parallel import checkpoint
from moe_mx.recipes.corpus import Corpus
from moe_mx.recipes.masters import MasterWeights
from moe_mx.recipes.preset import Training
from moe_mx.recipes.ranks import Ranks

BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class Task:
    """What a recipe trains."""

    model: nn.Module
    masters: MasterWeights | None  # None under FSDP2, which keeps its own
    losses: Callable[[Tensor], Tensor]  # maps tokens [sequences, length + 1] to each sequence's mean loss
    take_loads: Callable[[], list[Tensor]]  # each layer's tokens per expert since the last call
    finish: Callable[[Path], None] = lambda out: None  # runs after the last step


def sequence_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets).mean(1)


def split_batch(training: Training, ranks: int) -> tuple[int, int]:
    """Returns how many micro-batches each rank runs in a step, and their size."""
    share, spare = divmod(training.batch_size, ranks)
    if spare:
        raise UsageError(f"--batch-size is {training.batch_size}, but must be a multiple of the {ranks} ranks")
    size = min(training.micro_batch_size or share, share)
    if share % size:
        raise UsageError(f"--micro-batch-size is {size}, but must divide each rank's {share} sequences")
    return share // size, size


def learning_rate(training: Training, step: int) -> float:
    """Rises in a line, then falls in a line to zero just after the last step. Steps count from 1."""
    warmup = max(math.ceil(training.warmup * training.steps), 1)
    return training.learning_rate * min(step / warmup, (training.steps + 1 - step) / (training.steps + 1 - warmup))


class Learner:
    def __init__(self, task: Task, corpus: Corpus, training: Training, ranks: Ranks) -> None:
        self.task, self.corpus, self.training, self.ranks = task, corpus, training, ranks
        self.micro_batches, self.micro_batch_size = split_batch(training, ranks.size)
        masters, model = task.masters, task.model
        trained = (
            masters.parameters if masters else {name: p for name, p in model.named_parameters() if p.requires_grad}
        )
        self.parameters = list(trained.values())
        # A checkpoint holds only what training can change.
        persistent = model.state_dict().keys()
        self.state = trained | {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": training.weight_decay},
            {"params": [p for p in self.parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW([group for group in groups if group["params"]], betas=BETAS, fused=True)

    def step(self, step: int) -> dict[str, Any]:
        """Trains on one batch and returns its metrics. Those on the GPU stay there: nothing here waits for it."""
        training, ranks = self.training, self.ranks
        share = training.batch_size // ranks.size
        first = (step - 1) * training.batch_size + ranks.rank * share
        batch = self._to_device(self.corpus.training(range(first, first + share), training.seed))
        # Dropout then depends on no state that a checkpoint would have to hold.
        _generator(ranks.device).manual_seed(hash((training.seed, step, ranks.rank)) % 2**63)
        probing = training.probe_every > 0 and step % training.probe_every == 0
        # Under FSDP2, a quantized copy of every whole weight would undo the sharding.
        reuse = self.micro_batches > 1 and ranks.control is None
        metrics: dict[str, Any] = {}
        losses = []
        self.task.model.train()
        with moe_mx.reuse_weights() if reuse else contextlib.nullcontext():
            for index, tokens in enumerate(batch.split(self.micro_batch_size)):
                with self._probe(metrics) if probing and index == 0 else contextlib.nullcontext():
                    loss = self.task.losses(tokens).mean() / self.micro_batches
                    loss.backward()
                losses.append(loss.detach())
        grad_norm = parallel.clip_grad_norm_(self.parameters, training.max_grad_norm or math.inf)
        rate = learning_rate(training, step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._publish()
        loss = ranks.sum(torch.stack(losses).sum()) / ranks.size
        return {"loss": loss, "grad_norm": grad_norm, "learning_rate": rate} | self._loads() | metrics

    @torch.no_grad()
    def evaluate(self) -> float:
        """The mean loss on held-out sequences."""
        count, size = min(self.training.eval_sequences, self.corpus.held_out_sequences), self.micro_batch_size
        total = torch.zeros((), device=self.ranks.device)
        self.task.model.eval()
        with torch.compiler.set_stance("force_eager"):  # It is too rare to repay a second compilation.
            for start in range(0, count, size * self.ranks.size):
                first = start + self.ranks.rank * size
                wanted = range(first, min(first + size, count))
                # A rank with nothing left still has to run the collectives of a forward pass.
                tokens = self._to_device(self.corpus.held_out(wanted or [0], count))
                total += self.task.losses(tokens)[: len(wanted)].sum()
        return self.ranks.sum(total).item() / count

    def save(self, folder: Path, step: int) -> None:
        checkpoint.save(folder, self.state, self.optimizer, {"step": step})

    def load(self, folder: Path) -> int:
        """Returns the step that the checkpoint was taken after."""
        step = checkpoint.load(folder, self.state, self.optimizer)["step"]
        self._publish()
        return step

    def _publish(self) -> None:
        if self.task.masters:
            self.task.masters.publish()

    def _to_device(self, tokens: Tensor) -> Tensor:
        return (
            tokens.pin_memory().to(self.ranks.device, non_blocking=True) if self.ranks.device.type == "cuda" else tokens
        )

    def _loads(self) -> dict[str, Tensor]:
        if not (layers := self.task.take_loads()):
            return {}
        loads = torch.stack(layers)
        shares = loads / loads.sum(1, keepdim=True).clamp(min=1)
        return {"expert_load": shares.mean(0), "max_expert_load": shares.max() * shares.shape[1]}

    @contextlib.contextmanager
    def _probe(self, metrics: dict[str, Any]) -> Iterator[None]:
        with moe_mx.probe(self.task.model) as report:
            yield
        metrics["numerics"] = report


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
