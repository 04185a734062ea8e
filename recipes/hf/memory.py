"""The memory that a fine-tune needs on each rank's device, worked out from the model's config alone."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.nn.frozen import projections
from moe_mx.recipes.run.learner import split_batch, steps_in_backward
from moe_mx.recipes.run.loss import CHUNK
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.settings import Training

GIB = 2**30
TILE_STATE = 1 / 16  # bytes a weight
LORA_RANK = 16  # to suggest


@dataclass(frozen=True)
class Job:
    """What the memory depends on, beside the model."""

    training: Training
    ranks: int
    float_bytes: int  # of what the model computes in
    code_bytes: float | None  # of a frozen expert's weight; None with --precision bf16
    lora: int
    only: Sequence[str]


@dataclass(frozen=True)
class Need:
    """Bytes."""

    weights: float
    training: float  # gradients, master weights and the optimizer's state
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.training + self.activations


def estimate(model: Any, job: Job) -> Need:
    """model: on the meta device."""
    training, size = job.training, job.float_bytes
    experts = {module.get_parameter(name) for module in model.modules() for name in projections(module)}
    experts = {parameter for parameter in experts if parameter.ndim == 3}
    routed, everything = (sum(parameter.numel() for parameter in some) for some in (experts, model.parameters()))
    chosen = {x for name, x in model.named_parameters() if any(fnmatchcase(name, p) for p in job.only or ["*"])}
    trained = sorted(parameter.numel() for parameter in chosen)
    held = 4 if job.ranks > 1 else size  # FSDP2 shards float32, which is its own master
    weights: float
    if training.trainable_codes:
        weights = 2 * routed + size * (everything - routed)
        early = steps_in_backward(training, job.ranks)
        velocity = size * sum(parameter.numel() for parameter in chosen - experts)
        rest = velocity + TILE_STATE * sum(trained) + size * (sum(trained[-2:]) * job.ranks if early else sum(trained))
    elif job.lora:
        weights = (job.code_bytes or held) * routed + held * (everything - routed)
        rest = 16 * job.lora * sum(len(w) * (w.shape[1] + w.shape[2]) for w in experts)
    else:
        weights, rest = held * everything, (12 if held == 4 else 16) * sum(trained)

    config = model.config.get_text_config()
    layers, hidden = config.num_hidden_layers, config.hidden_size
    # FSDP2 holds this layer whole and the next one, but for the experts of other ranks.
    gathered = 2 * size * (everything - routed + routed / training.ep) / layers if job.ranks > 1 else 0
    tokens = split_batch(training, job.ranks)[1] * training.sequence_length
    width = max((parameter[0].numel() // hidden for parameter in experts), default=0)
    # A layer keeps about fourteen vectors for attention and its norms, and each chosen expert's first product.
    layer = 14 * hidden + (getattr(config, "num_experts_per_tok", None) or 1) * width
    kept = layers * hidden + layer if training.recompute else layers * layer
    # The logits, and their gradient in chunks and then whole. A chunk is also there twice in float32.
    loss = 3 * size * tokens * config.vocab_size + 8 * min(CHUNK, tokens * config.vocab_size)
    return Need(weights / job.ranks + gathered, rest / job.ranks, size * tokens * kept + loss)


def check_fits(model: Any, job: Job, ranks: Ranks, full_sequences: bool) -> None:
    """Only what is sure not to fit is refused: the activations are an estimate, and sequences may be short."""
    need, memory = estimate(model, job), ranks.memory()
    print(
        f"memory: about {need.total / GIB:,.1f} GiB{' a rank' * (job.ranks > 1)}"
        + (f" of {memory / GIB:,.1f}" if memory else "")
        + f": {need.weights / GIB:,.1f} for weights, {need.training / GIB:,.1f} for gradients and the optimizer, and "
        f"{need.activations / GIB:,.1f} for activations",
        flush=True,
    )
    if memory is None or need.total <= memory:
        return
    ways = "".join(f"\n  {options}: about {total / GIB:,.1f} GiB" for options, total in _ways(model, job, memory))
    advice = f"Each of these would fit:{ways}" if ways else "Lower --sequence-length, or use a larger device."
    if need.total - need.activations * (0.5 if full_sequences else 1) > memory:
        raise UsageError(
            f"the run needs about {need.total / GIB:,.1f} GiB of memory, but has {memory / GIB:,.1f}. {advice}"
        )
    print(f"note: the run may not fit. {advice}", flush=True)


def _ways(model: Any, job: Job, memory: int) -> Iterator[tuple[str, float]]:
    """For each way of training, the fewest further options with which it fits."""
    kinds = [[("", job)]]
    if job.code_bytes and not job.lora:
        if not job.training.trainable_codes:
            kinds.append([("--trainable-codes", _with(job, trainable_codes=True, max_grad_norm=0.0))])
        adapters = dataclasses.replace(_with(job, trainable_codes=False), lora=LORA_RANK, only=())
        dropped = "--trainable-codes" if job.training.trainable_codes else "--only" if job.only else ""
        kinds.append([(f"--lora {LORA_RANK}" + f" (without {dropped})" * bool(dropped), adapters)])
    counts = (job.ranks << doublings for doublings in range(1, 11))
    kinds.append([_on_ranks(job, count) for count in counts])
    for kind in kinds:
        tried = ((f"{how} {more}".strip(), leaner) for how, each in kind for more, leaner in _leaner(each))
        totals = ((options, estimate(model, each).total) for options, each in tried)
        if found := next(((options, total) for options, total in totals if total <= memory), None):
            yield found


def _on_ranks(job: Job, count: int) -> tuple[str, Job]:
    batch = -(-job.training.batch_size // count) * count
    options = f"torchrun on {count} such devices" + f", with --batch-size {batch}" * (batch != job.training.batch_size)
    return options, dataclasses.replace(_with(job, batch_size=batch, micro_batch_size=0), ranks=count)


def _leaner(job: Job) -> Iterator[tuple[str, Job]]:
    yield "", job
    recompute = "" if job.training.recompute else "--set training.recompute=true "
    job = _with(job, recompute=True)
    yield recompute, job
    yield f"{recompute}--micro-batch-size 1", _with(job, micro_batch_size=1)
    if job.training.trainable_codes:  # A step of one micro-batch keeps no gradients.
        unclipped = "--set training.max_grad_norm=0 " * bool(job.training.max_grad_norm)
        for share in dict.fromkeys((split_batch(job.training, job.ranks)[1], 1)):
            single = _with(job, batch_size=share * job.ranks, micro_batch_size=0, max_grad_norm=0.0)
            yield f"{recompute}{unclipped}--batch-size {share * job.ranks}", single


def _with(job: Job, **settings: Any) -> Job:
    return dataclasses.replace(job, training=dataclasses.replace(job.training, **settings))
