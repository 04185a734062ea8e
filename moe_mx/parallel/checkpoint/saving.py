"""The steps of a save. Rank 0 plans it and makes it take effect, and an error on any rank is raised on all."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moe_mx.parallel.agreement import from_first, to_first, together
from moe_mx.parallel.checkpoint import optimizer_state
from moe_mx.parallel.checkpoint.folder import Replacement
from moe_mx.parallel.checkpoint.index import CheckpointError, index_text
from moe_mx.parallel.checkpoint.pieces import Held, Samples, check_replicas
from moe_mx.parallel.checkpoint.planning import offer_of, plan
from moe_mx.parallel.checkpoint.storage import write_pieces

Group = dist.ProcessGroup | None


@contextlib.contextmanager
def step(failure: str, group: Group) -> Iterator[None]:
    """Without a group, it involves no other rank."""
    with contextlib.nullcontext() if group is None else together(CheckpointError, group):
        try:
            yield
        except Exception as error:
            raise CheckpointError(f"{failure}{'' if group is None else f' on rank {group.rank()}'}: {error}") from error


def write(
    folder: Path, held: dict[str, Held], plain: Collection[str], samples: Samples, values: dict[str, Any], group: Group
) -> None:
    """plain: the names to compare between ranks. values: the optimizer's plain values, and `extra`."""
    failure, work = f"cannot save to {folder}", []
    with contextlib.closing(Replacement(folder)) as replacement:
        with step(failure, group):
            offer = {name: offer_of(tensor, name in plain) for name, tensor in held.items() if tensor.pieces}
        everyone = to_first((offer, samples, values["optimizer"]), group)
        with step(failure, group):
            if everyone:
                offers, all_samples, optimizers = map(list, zip(*everyone, strict=True))
                check_replicas(all_samples)
                (tensors, of_ranks), values["optimizer"] = plan(offers), optimizer_state.merge(optimizers)
                replacement.begin()
                work = [(replacement.shards.name, files) for files in of_ranks]
        shards, files = from_first(work, group)
        with step(failure, group):
            written = {file: write_pieces(folder / shards / file, contents, held) for file, contents in files.items()}
        checksums = {file: checksum for each in to_first(written, group) for file, checksum in each.items()}
        with step(failure, group):
            if everyone:
                replacement.commit(index_text(shards, values, tensors, checksums), checksums)
