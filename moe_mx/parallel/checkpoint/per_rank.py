"""Plain tensors that differ between ranks, such as a random generator's state or a batch norm's statistics.

The first rank that holds one stores it under its name. Each rank whose value is another stores `rank<r>of<n>/<name>`.
"""

import re
import warnings
from collections.abc import Collection

import torch.distributed as dist

from moe_mx.parallel.agreement import is_distributed
from moe_mx.parallel.checkpoint.index import CheckpointError, Index

OWN = re.compile(r"rank(?P<rank>\d+)of(?P<ranks>\d+)/(?P<name>.+)")


def own_name(name: str, rank: int, ranks: int) -> str:
    return f"rank{rank}of{ranks}/{name}"


def differing(index: Index) -> set[str]:
    return {own["name"] for own in map(OWN.fullmatch, index.tensors) if own}


def use_own(index: Index, replicated: Collection[str], private: Collection[str]) -> dict[str, str]:
    """Returns where this rank's own values are stored, and gives `index` their shapes.

    At another world size there are none. `replicated` names then get the first rank's, and `private` ones raise.
    """
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
    sources = {}
    for own in filter(None, map(OWN.fullmatch, list(index.tensors))):
        name, cause = own["name"], f"{own['name']} differed between the {own['ranks']} ranks that saved it"
        if int(own["ranks"]) == ranks:
            if int(own["rank"]) == rank:
                sources[name], index.tensors[name] = own[0], index.tensors[own[0]]
        elif name in private:
            raise CheckpointError(f"{cause}, but this job has {ranks}: load it on as many, or leave it out of model")
        elif name in replicated or name.startswith("optimizer/"):
            warnings.warn(f"moe_mx: {cause}. All {ranks} get the first one's, as under DDP.", stacklevel=3)
    return sources
