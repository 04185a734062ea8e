"""The processes of a run: one, or all that torchrun starts."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_mx import parallel
from moe_mx.errors import UsageError
from moe_mx.parallel.agreement import gather, host_group

T = TypeVar("T")

START = dist.constants.default_pg_timeout  # as long as the store lets the other ranks wait


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: dist.ProcessGroup | None = None  # on the CPU, for all but tensors; None without torchrun

    @property
    def dtype(self) -> torch.dtype:
        """What a model computes in, outside its experts. Most CPUs have no bf16 arithmetic."""
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def layout(self, ep: int) -> parallel.Layout | None:
        return None if self.control is None else parallel.Layout(self.device.type, ep=ep)

    def sharder(self, layout: parallel.Layout | None) -> Callable[[nn.Module], object]:
        """Returns what to call on each block of a model and then on the whole, to spread it over the ranks."""
        if layout is None:
            return lambda module: None
        from torch.distributed.fsdp import MixedPrecisionPolicy

        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32)
        return functools.partial(layout.fully_shard, mp_policy=policy)

    def memory(self) -> int | None:
        """The bytes of this rank's device, if they can be known."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, flush=True)

    def sum(self, x: Tensor) -> Tensor:
        if self.control is not None:
            dist.all_reduce(x)
        return x

    def each(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. A mistake that one rank finds stops them all, with its message."""
        result, mistake = _attempt(action)
        mistakes = self._gather(mistake)
        for rank, found in enumerate(mistakes):
            if found is not None:
                raise UsageError(found if len(set(mistakes)) == 1 else f"on rank {rank}, {found}")
        return result

    def first(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0. Every rank gets its result, or stops with its message."""
        result, mistake = self._gather(_attempt(action) if self.rank == 0 else None)[0]
        if mistake is not None:
            raise UsageError(mistake)
        return result

    def _gather(self, value: Any) -> list[Any]:
        return [value] if self.control is None else list(gather(value, self.control).values())


def _attempt(action: Callable[[], Any]) -> tuple[Any, str | None]:
    try:
        return action(), None
    except (UsageError, OSError) as error:
        return None, str(error)


def _name_of_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A name that the living ranks share and no earlier attempt had. Each node counts restarts in its own way.

    Rank 0 makes it up, and writes it on the tickets that the others draw. A ticket's number is never drawn twice.
    """
    if rank:
        name = store.get(f"ticket {store.add('tickets', 1)}").decode()
        store.add(f"{name} joined", 1)
        return name
    name, served, deadline = uuid.uuid4().hex, 0, time.monotonic() + START.total_seconds()
    while (joined := 1 + store.add(f"{name} joined", 0)) < size:
        if time.monotonic() > deadline:
            raise UsageError(f"only {joined} of {size} ranks started within {START}")
        drawn = store.add("tickets", 0)
        for ticket in range(served + 1, drawn + 1):
            store.set(f"ticket {ticket}", name)
        served = drawn
        time.sleep(0.01)
    return name


@contextlib.contextmanager
def start_ranks(device_type: str) -> Iterator[Ranks]:
    """Joins torchrun's job, if there is one: through NCCL if each rank has a GPU to itself, and otherwise gloo."""
    gpus = torch.cuda.device_count() if device_type != "cpu" and torch.cuda.is_available() else 0
    if device_type == "cuda" and not gpus:
        raise UsageError("--device is cuda, but torch finds no GPU")
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", os.environ.get("RANK", 0))) % gpus)
        if gpus
        else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(device)
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Ranks(device)
        return
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    store = dist.PrefixStore(_name_of_attempt(store, rank, size), store)
    nccl = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    dist.init_process_group(
        "nccl" if nccl else "gloo", store=store, rank=rank, world_size=size, device_id=device if nccl else None
    )
    control = host_group("control")  # in which the other ranks wait while the first reads the corpus
    yield Ranks(device, rank, size, control)
    # After an error, the other ranks may never get here; torchrun ends them.
    dist.barrier(control)
    dist.destroy_process_group()
