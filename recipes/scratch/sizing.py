"""What a preset costs, worked out before any of it is built."""

import torch

from moe_mx.errors import UsageError
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.settings import Training
from moe_mx.recipes.scratch.model import Block
from moe_mx.recipes.scratch.preset import Shape


def count_parameters(shape: Shape) -> tuple[int, int]:
    """All of them, and those that a token is multiplied by."""
    with torch.device("meta"):
        block = Block(shape, None)
    each, routed = (sum(p.numel() for p in module.parameters()) for module in (block, block.moe.experts))
    idle = routed // shape.num_experts * (shape.num_experts - shape.top_k)
    table = shape.vocab_size * shape.hidden_size
    return shape.layers * each + 2 * table + shape.hidden_size, shape.layers * (each - idle) + table


def flops_per_token(shape: Shape, length: int) -> int:
    """Forward and backward: 6 for each active parameter, and attention's causal half. Recomputation does not count."""
    return 6 * (count_parameters(shape)[1] + shape.layers * shape.hidden_size * length)


def check_fits(shape: Shape, training: Training, micro_batch_size: int, ranks: Ranks) -> None:
    """Refuses what cannot fit. A system that overcommits memory would kill the process with no message."""
    if (memory := ranks.memory()) is None:
        return
    parameters = count_parameters(shape)[0]
    # Codes with their remainders, or float32 weights, gradients and two moments.
    state = (2 if training.trainable_codes else 16) * parameters // ranks.size
    layer_inputs = 2 * shape.layers * shape.hidden_size * micro_batch_size
    batch = training.sequence_length * (8 * training.batch_size // ranks.size + layer_inputs)
    if state + batch > memory:
        raise UsageError(
            f"the preset is too large for {memory / 2**30:,.0f} GiB of memory: its {parameters:,} parameters take "
            f"{state / 2**30:,.0f} GiB a rank to train, and a batch at least {batch / 2**30:,.0f}. "
            f"Use {'--trainable-codes, ' * (not training.trainable_codes)}more ranks, or a smaller model or batch"
        )
