"""Lays stacked expert parameters out in a Megatron distributed checkpoint as Megatron's own experts are."""

from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

Offset = tuple[int, int, int]  # Megatron's (axis, this rank's piece, the number of pieces)


class ExpertShards(NamedTuple):
    """Where one rank's experts of one layer belong in a checkpoint."""

    prefix: str
    outer: tuple[Offset, ...]  # the axes that enclosing modules add, such as the layer's
    local: range  # the global numbers of this rank's experts
    total: int
    tp_rank: int
    tp_size: int
    dp_rank: int
    singleton: bool  # whether each expert has keys of its own, and not a place on an axis

    def _place(self, key: str, expert: int) -> tuple[str, tuple[Offset, ...]]:
        if self.singleton:
            head, _, tail = key.rpartition("experts.")
            return f"{head}experts.{expert}.{tail}", self.outer
        return key, (*self.outer, (len(self.outer), expert, self.total))

    def tensor(self, name: str, parameter: Tensor, shape: tuple[int, ...], tp_axis: int, gated: bool) -> Any:
        """shape: one expert's on this rank. If `gated`, its first axis holds this rank's gate, then its up."""
        halves = ("_w", "_v") if gated else ("",)

        # Megatron calls these for the parameter and for each of its optimizer states, under a key of its choice.
        def split(key: str, values: Tensor, replica_id: Any, flattened_range: slice | None) -> list[Any]:
            if flattened_range is not None:
                raise NotImplementedError("flattened optimizer shards of moe_mx experts cannot be checkpointed")
            shards = []
            for expert, own in zip(self.local, values.detach().view(-1, *shape), strict=True):
                own_key, offsets = self._place(key, expert)
                for half, (suffix, piece) in enumerate(zip(halves, own.chunk(len(halves)), strict=True)):
                    before, pieces = (0, 1) if self.singleton else (half, len(halves))
                    tp_offset = (len(offsets) + tp_axis, before * self.tp_size + self.tp_rank, pieces * self.tp_size)
                    shards.append(
                        ShardedTensor.from_rank_offsets(
                            own_key + (suffix if self.singleton else ""),
                            piece,
                            *offsets,
                            tp_offset,
                            replica_id=replica_id,
                            prepend_axis_num=len(offsets),
                        )
                    )
            return shards

        def merge(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).view(parameter.shape)

        return ShardedTensorFactory(f"{self.prefix}experts.{name}", parameter, split, merge, (0, 0, self.dp_rank))

    def extra_states(self) -> dict[str, Any]:
        """Empty entries, which Megatron's own experts require of a checkpoint."""
        return {
            f"{self.prefix}expert{expert}.{layer}._extra_state": make_sharded_object_for_checkpoint(
                None,
                *self._place(f"{self.prefix}experts.{layer}._extra_state", expert),
                (0, self.tp_rank, self.dp_rank),
            )
            for expert in self.local
            for layer in ("linear_fc1", "linear_fc2")
        }
