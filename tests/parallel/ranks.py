"""Runs a test on several ranks, which meet through a file and talk over the loopback interface."""

import contextlib
import datetime
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_mx.kernels import ops
from moe_mx.parallel.checkpoint.pieces import held
from tests.helpers import assert_close

TIMEOUT = 600  # seconds until ranks count as hung; torchtitan's trainer takes over 120 on two busy cores

# Forking from a process that has done the imports starts a rank in milliseconds.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload([__name__, "torch.distributed.fsdp._fully_shard", "torch._dynamo"])


def _demand_contiguous(name, count):
    """The reference kernels take any strides, but the CUDA ones rely on the contract."""
    op = getattr(ops, name)

    def checked(*arguments):
        tensors = tree_leaves(arguments[:count])
        assert all(t.is_contiguous() for t in tensors if isinstance(t, torch.Tensor)), (
            f"{name} needs contiguous tensors"
        )
        return op(*arguments)

    setattr(ops, name, checked)


def _rank_main(module, name, arguments, rank, ranks, backend, folder):
    try:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.set_num_threads(1)
        if arguments.get("device") == "cuda":
            torch.cuda.set_device(0)
            torch.cuda.init()
        timeout = datetime.timedelta(seconds=TIMEOUT)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
        torch.manual_seed(0)
        for op, count in (("route", 1), ("combine", 2), ("activate", 3), ("activate_backward", 4)):
            _demand_contiguous(op, count)
        function = getattr(importlib.import_module(module), name)
        getattr(function, "__wrapped__", function)(**arguments)
        dist.barrier()
    except BaseException:
        Path(folder, f"{time.time_ns()}.error").write_text(f"rank {rank} of {ranks}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def launch(function, ranks, backend="gloo", /, **arguments):
    """Calls a module's function on each rank. Like torchrun, stops all ranks when one fails."""
    with tempfile.TemporaryDirectory() as folder:
        call = function.__module__, function.__name__, arguments
        processes = [context.Process(target=_rank_main, args=(*call, r, ranks, backend, folder)) for r in range(ranks)]
        deadline = time.monotonic() + TIMEOUT
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.is_alive()]:
                if any(process.exitcode for process in processes):
                    break
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), "the ranks hang"
            codes = [process.exitcode for process in processes]
        finally:
            for process in filter(context.Process.is_alive, processes):
                process.kill()
                process.join()
        errors = "".join(path.read_text() for path in sorted(Path(folder).glob("*.error"))[:1])
        assert codes == [0] * ranks, f"exit codes {codes}\n{errors}"


def on_ranks(test):
    """Runs a test's body on each rank. Its arguments `ranks` (by default 2) and `group` (gloo) say on which."""

    @functools.wraps(test)
    def run(**arguments):
        launch(test, arguments.get("ranks", 2), arguments.get("group", "gloo"), **arguments)

    return run


def world_mesh(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def my_rows(sizes):
    start = sum(sizes[: dist.get_rank()])
    return slice(start, start + sizes[dist.get_rank()])


class Collectives(TorchDispatchMode):
    """Records each collective, and each wait for one, as torch's dispatcher sees it: its name and its arguments."""

    def __init__(self, calls=None):
        super().__init__()
        self.calls = [] if calls is None else calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace:
            self.calls.append((op.overloadpacket.__name__, args))
        return op(*args, **(kwargs or {}))

    def inputs(self, name, position=0):
        return [args[position] for called, args in self.calls if called == name]


@contextlib.contextmanager
def bytes_sent():
    """A list that ends up with the size of each all-to-all of tokens or their results."""
    sizes = []
    with Collectives() as seen:
        yield sizes
    sizes += [rows.nbytes for rows in seen.inputs("all_to_all_single")]


def whole(tensor):
    """A tensor of any layout, in the shape it has on one rank."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    if tensor.is_cuda:  # DTensor's own collectives do not run on gloo with CUDA tensors
        shape, pieces = held("gate_up_proj", tensor)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, {offsets: piece.cpu() for offsets, piece in pieces.items()})
        full = torch.full(shape, torch.nan, dtype=tensor.dtype)
        for offsets, piece in (item for pieces in everyone for item in pieces.items()):
            full[tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))] = piece
        return full.cuda()
    full = tensor.detach().full_tensor()
    return full.flatten(1, 2) if full.ndim == 4 else full


def assert_same_gradients(model, reference, tolerance):
    """Judges each expert on its own."""
    for parameter, (name, expected) in zip(model.parameters(), reference.named_parameters(), strict=True):
        assert (parameter.grad is not None) == expected.requires_grad, name
        if expected.requires_grad:
            actual = whole(parameter.grad)
            wanted = torch.zeros_like(expected) if expected.grad is None else expected.grad
            for ours, theirs in zip(actual, wanted, strict=True) if actual.ndim == 3 else [(actual, wanted)]:
                assert_close(ours, theirs, tolerance, f"the gradient of {name}")
