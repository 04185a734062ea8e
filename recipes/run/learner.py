"""A model with its optimizer and data: what one step of training is, and one evaluation."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import moe_mx
from moe_mx import parallel
from moe_mx.errors import UsageError
from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.parallel import checkpoint
from moe_mx.recipes.data.corpus import Batch, Corpus
from moe_mx.recipes.run.masters import MasterWeights
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.settings import Training

BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class Task:
    """What a recipe trains."""

    model: nn.Module
    masters: MasterWeights | None  # None under FSDP2, which keeps its own, and with trainable codes
    loss: Callable[[Batch], Tensor]  # summed over the batch's targets
    take_loads: Callable[[], list[Tensor]]  # each layer's tokens per expert since the last call
    finish: Callable[[Sequence[int]], None] = lambda stops: None  # saves the result, given the tokens that end answers
    result_bytes: int = 0  # on the disk
    flops_per_token: int | None = None
    router_losses: Callable[[], list[dict[str, Tensor]]] = list  # each layer's, in the latest micro-batch


def split_batch(training: Training, ranks: int) -> tuple[int, int]:
    """Returns how many micro-batches each rank runs in a step, and their size."""
    share, spare = divmod(training.batch_size, ranks)
    if spare:
        raise UsageError(f"--batch-size is {training.batch_size}, but must be a multiple of the {ranks} ranks")
    size = min(training.micro_batch_size or share, share)
    if share % size:
        raise UsageError(f"--micro-batch-size is {size}, but must divide each rank's {share} sequences")
    return share // size, size


def steps_in_backward(training: Training, ranks: int) -> bool:
    """Whether each gradient can be used and freed at once, as none is to be summed or clipped."""
    return training.trainable_codes and not training.max_grad_norm and split_batch(training, ranks)[0] == 1


def learning_rate(training: Training, step: int) -> float:
    """Rises in a line, then falls to `min_learning_rate` just after the last step. Steps count from 1."""
    peak, least, end = training.learning_rate, training.min_learning_rate, training.steps + 1
    warmup = max(math.ceil(training.warmup * training.steps), 1)
    if step <= warmup:
        return peak * (step / warmup)
    falling = end - warmup
    if training.schedule == "wsd":
        falling = min(math.ceil(training.decay * training.steps) + 1, falling)
    left = min((end - step) / falling, 1)
    return least + (peak - least) * ((1 - math.cos(math.pi * left)) / 2 if training.schedule == "cosine" else left)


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
        groups = [group for group in groups if group["params"]]
        self.in_backward = steps_in_backward(training, ranks.size)
        self.optimizer: torch.optim.Optimizer = (
            moe_mx.TileAdafactor(groups, training.learning_rate, in_backward=self.in_backward)
            if training.trainable_codes
            else torch.optim.AdamW(groups, betas=BETAS, fused=True)
        )
        self._skipped: Tensor | int = 0

    def step(self, step: int) -> dict[str, Any]:
        """Trains on one batch and returns its metrics. Those on the GPU stay there: nothing here waits for it."""
        training, ranks = self.training, self.ranks
        share = training.batch_size // ranks.size
        first = (step - 1) * training.batch_size + ranks.rank * share
        batch = self.corpus.training(range(first, first + share), training.seed).to(ranks.device)
        # Every target of the step weighs the same, wherever it lies. Gradients are averaged over the ranks.
        targets = ranks.sum(batch.count()) / ranks.size
        # Dropout then depends on no state that a checkpoint would have to hold.
        _generator(ranks.device).manual_seed(hash((training.seed, step, ranks.rank)) % 2**63)
        probing = training.probe_every > 0 and step % training.probe_every == 0
        rate = learning_rate(training, step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        metrics: dict[str, Any] = {}
        losses: list[Tensor] = []
        router_losses: list[dict[str, Tensor]] = []
        self.task.model.train()
        for start in range(0, share, self.micro_batch_size):
            with self._probe(metrics) if probing and start == 0 else contextlib.nullcontext():
                loss = self.task.loss(batch[start : start + self.micro_batch_size]) / targets
                loss.backward()
            losses.append(loss.detach())
            router_losses += self.task.router_losses()
        if not self.in_backward:
            metrics["grad_norm"] = parallel.clip_grad_norm_(self.parameters, training.max_grad_norm or math.inf)
        self.optimizer.step()
        if isinstance(self.optimizer, moe_mx.TileAdafactor):
            before, self._skipped = self._skipped, self.optimizer.skipped_tiles().to(ranks.device)
            metrics["skipped_tiles"] = ranks.sum(self._skipped - before)
        self.optimizer.zero_grad()
        self.publish()
        loss = ranks.sum(torch.stack(losses).sum()) / ranks.size
        for name in router_losses[0] if router_losses else ():
            mean = torch.stack([each[name] for each in router_losses]).mean()
            metrics[f"router_loss/{name}"] = ranks.sum(mean) / ranks.size
        if batch.positions is not None:
            metrics["answer_tokens"] = (targets * ranks.size).round().long()
            metrics["conversation_tokens"] = ranks.sum((batch.positions >= 0).sum())
        return {"loss": loss, "learning_rate": rate} | self._loads() | metrics

    @torch.no_grad()
    def evaluate(self) -> float:
        """The mean loss on held-out sequences."""
        count, size = min(self.training.eval_sequences, self.corpus.held_out_sequences), self.micro_batch_size
        total = torch.zeros(2, dtype=torch.float64, device=self.ranks.device)  # the loss and its targets
        self.task.model.eval()
        with torch.compiler.set_stance("force_eager"):  # It is too rare to repay a second compilation.
            for start in range(0, count, size * self.ranks.size):
                first = start + self.ranks.rank * size
                wanted = range(first, min(first + size, count))
                # A rank with nothing left still has to run the collectives of a forward pass.
                batch = self.corpus.held_out(wanted or [0], count).to(self.ranks.device)
                loss = self.task.loss(batch)
                if wanted:
                    total += torch.stack([loss.double(), batch.count().double()])
        summed, targets = self.ranks.sum(total).tolist()
        return summed / targets

    def checkpoint_bytes(self) -> int:
        if self.training.trainable_codes:
            moments = [x for state in self.optimizer.state.values() for x in state.values()]
        else:
            moments = 2 * self.parameters  # AdamW makes them in its first step.
        tensors = (*self.state.values(), *moments)
        return sum(x.numel() * (2 if isinstance(local(x), TrainableCodes) else x.itemsize) for x in tensors)

    def save(self, folder: Path, step: int) -> None:
        checkpoint.save(folder, self.state, self.optimizer, {"step": step})

    def load(self, folder: Path) -> int:
        """Returns the step that the checkpoint was taken after."""
        step = checkpoint.load(folder, self.state, self.optimizer)["step"]
        self.publish()
        return step

    def publish(self) -> None:
        """Gives the model the weights that `parameters` hold."""
        if self.task.masters:
            self.task.masters.publish()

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
