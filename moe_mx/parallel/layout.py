"""`Layout`: expert parallelism together with FSDP2 or DDP."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from moe_mx import checks
from moe_mx.parallel.agreement import check_same, is_distributed
from moe_mx.parallel.balance import pool_balance
from moe_mx.parallel.ddp import hide_from_ddp
from moe_mx.parallel.sharding import (
    Wire,
    check_options,
    describe,
    expert_parallel,
    sharded_parameters,
    unsharded_experts,
)


class Layout:
    """Arranges all ranks as a data x expert x width mesh. Every rank makes one, and has tokens of its own.

    Each run of `ep * width` ranks holds one set of the experts: `ep` deals them out, and `width` splits each one's
    intermediate size. `wire` and `chunks` are those of `expert_parallel`.
    """

    def __init__(self, device_type: str, ep: int = 1, *, width: int = 1, wire: Wire = "auto", chunks: int = 1) -> None:
        if not is_distributed():
            raise RuntimeError("Layout needs a process group: call torch.distributed.init_process_group first")
        ranks = dist.get_world_size()
        check_same("the Layout", {"device_type": device_type, "ep": ep, "width": width, "wire": wire, "chunks": chunks})
        check_options(wire, chunks)
        checks.check_size("ep", ep, 1, checks.MAX_EXPERTS)
        checks.check_size("width", width, 1, checks.MAX_WIDTH)
        if ranks % (ep * width):
            degree = f"ep is {ep}" if width == 1 else f"ep * width is {ep * width}"
            raise ValueError(f"{degree}, but must divide the number of ranks, {ranks}")
        self.ep, self.width, self.wire, self.chunks = ep, width, wire, chunks
        self.world = init_device_mesh(device_type, (ranks,), mesh_dim_names=("world",))
        shape = (ranks // (ep * width), ep, width)
        self.mesh = init_device_mesh(device_type, shape, mesh_dim_names=("data", "expert", "width"))

    def fully_shard(self, module: nn.Module, **options: Any) -> nn.Module:
        """`torch.distributed.fsdp.fully_shard`, whose options it takes: call it on each block and then on the model.

        Experts are sharded over their ranks and then over the data dimension; all else over all ranks.
        """
        found = self._shard_experts(module)
        # The routing weights are an input of the experts, and must not be rounded on the way in.
        policy = options.get("mp_policy") or MixedPrecisionPolicy()
        of_experts = options | {
            "mp_policy": dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None),
            "reshard_after_forward": options.get("reshard_after_forward") is not False,
        }
        for experts in found:
            _fully_shard(experts, self.mesh["data"], of_experts)
        if module not in found:
            _fully_shard(module, self.world, options)
        return module

    def ddp(self, model: nn.Module, **options: Any) -> DistributedDataParallel:
        """Wraps the whole model in `DistributedDataParallel`, whose options it takes."""
        self._shard_experts(model)
        sharded = sharded_parameters(model)
        hide_from_ddp(model, sharded)
        if self.mesh["data"].size() > 1:
            for parameter in sharded.values():
                # Like DDP, start the replicas equal even if the ranks' seeds differ.
                assert isinstance(parameter, DTensor)
                dist.broadcast(parameter.to_local().detach(), group=self.mesh["data"].get_group(), group_src=0)
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(self._average_over_data)
        return DistributedDataParallel(model, **options)

    def _shard_experts(self, module: nn.Module) -> list[nn.Module]:
        """Returns the experts that it sharded."""
        found = list(unsharded_experts(module).values()) if self.ep * self.width > 1 else []
        check_same("the model", describe(module))
        if found:
            mesh = self.mesh["expert", "width"] if self.width > 1 else self.mesh["expert"]
            expert_parallel(module, mesh, wire=self.wire, chunks=self.chunks, split_width=self.width > 1)
        pool_balance(module)
        return found

    @torch.no_grad()
    def _average_over_data(self, parameter: Tensor) -> None:
        """What earlier micro-batches left in the gradient is the same on all these ranks, so it stays as it is."""
        assert isinstance(parameter.grad, DTensor)
        data = self.mesh["data"]
        dist.all_reduce(parameter.grad.to_local().div_(data.size()), group=data.get_group())


def _fully_shard(module: nn.Module, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    def even_dim(parameter: Tensor) -> Shard:
        """FSDP2 pads dimension 0 to a multiple of the ranks, which would multiply the size of a few large experts."""
        shape = parameter.to_local().shape if isinstance(parameter, DTensor) else parameter.shape
        even = (dim for dim, size in enumerate(shape) if size % mesh.size() == 0)
        return Shard(next(even, 0) if len(shape) > 2 else 0)

    arguments: dict[str, Any] = {"shard_placement_fn": even_dim} | options
    fully_shard(module, mesh=mesh, **arguments)
