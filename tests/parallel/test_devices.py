"""Groups that take only CUDA tensors, as NCCL's do, and the GPU that each rank's collectives run on."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

import moe_mx
from moe_mx import parallel
from tests.helpers import devices
from tests.parallel.ranks import on_ranks, world_mesh


class PretendedGpu(TorchFunctionMode):
    """A tensor that is sent to "cuda" stays here, and the world's gloo sums it. Any other reaches the real group."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[1:2] == ("cuda",):
            self.sent = args[0].clone()
            return self.sent
        if function is dist.all_reduce and args[0] is getattr(self, "sent", None):
            return function(args[0])
        return function(*args, **(kwargs or {}))


@devices
@on_ranks
def test_tensors_on_the_cpu_are_summed_over_a_group_that_takes_only_cuda(device):
    group, rank = dist.new_group(backend="cuda:gloo"), dist.get_rank()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    mesh = DeviceMesh.from_group(group, "cpu")
    plain, sharded = nn.Parameter(torch.zeros(4)), nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Shard(0)]))
    plain.grad, sharded.grad = torch.full((4,), 10.0), DTensor.from_local(torch.full((2,), 3.0), mesh, [Shard(0)])
    layer = moe_mx.MoE(32, 32, 4, 2, balance="bias")
    parallel.pool_balance(layer, group)
    layer(torch.randn(10 + rank, 32)).sum().backward()
    with PretendedGpu() if device == "cpu" else contextlib.nullcontext():
        assert parallel.clip_grad_norm_([plain] * rank, 2.0, stages=group) == 20  # the first stage has no parameters
        assert parallel.clip_grad_norm_([sharded], 3.0).item() == pytest.approx(6)
        assert layer.update_balance().sum() == 42
    assert plain.grad[0].item() == pytest.approx(1 if rank else 10) and sharded.grad.to_local()[
        0
    ].item() == pytest.approx(1.5)


def test_a_checkpoint_needs_no_group_that_takes_cpu_tensors(tmp_path):
    dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        save_and_load(tmp_path)
    finally:
        dist.destroy_process_group()


def save_and_load(folder):
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    parallel.checkpoint.save(folder, {"x": torch.arange(3)})
    parallel.checkpoint.load(folder, loaded := {"x": torch.zeros(3).long()})
    assert loaded["x"].tolist() == [0, 1, 2]


@contextlib.contextmanager
def eight_gpus(current):
    """CUDA is in use already, as it is after `.to(f"cuda:{rank}")`."""
    facts = {"is_available": True, "is_initialized": True, "device_count": 8, "current_device": current}
    with (
        mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in facts.items()}),
        mock.patch.object(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu)),
        mock.patch.object(dist, "get_backend", lambda *_: "nccl"),
        mock.patch("moe_mx.parallel.layout.check_same", side_effect=InterruptedError),
    ):
        yield


@on_ranks
def test_ranks_that_never_chose_their_gpus_are_told_to():
    with eight_gpus(0), pytest.raises(RuntimeError, match=r"ranks 0 and 1 have the same current GPU.*set_device"):
        parallel.Layout("cuda", 2)
    with eight_gpus(dist.get_rank()), pytest.raises(InterruptedError):
        parallel.Layout("cuda", 2)
    layer, mesh = moe_mx.Experts(2, 32, 32), world_mesh()
    layer.parameters = lambda: [SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))]
    with eight_gpus(0), pytest.raises(RuntimeError, match=r"module is on GPU 1, but the current one is 0.*set_device"):
        moe_mx.expert_parallel(layer, mesh)
