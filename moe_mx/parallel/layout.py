"""`Layout`: expert parallelism together with FSDP2 or DDP."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from moe_mx import checks
from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.parallel.agreement import check_same, is_distributed, together
from moe_mx.parallel.balance import pool_balance
from moe_mx.parallel.ddp import hide_from_ddp
from moe_mx.parallel.finding import routed_experts
from moe_mx.parallel.gather import gather_experts, keeps_tiles_whole
from moe_mx.parallel.meshes import check_mesh, group_of, select_device, split_for_experts
from moe_mx.parallel.parameters import holders, was_sharded
from moe_mx.parallel.sharding import (
    Wire,
    check_options,
    describe,
    expert_parallel,
    sharded_parameters,
    unsharded_experts,
)
from moe_mx.torch_internals import rearm_hooks

KNOWN = "It shards moe_mx.Experts, moe_mx.MoE and the experts of transformers (for Llama 4, after convert)"


class Layout:
    """Arranges ranks as a data x expert x width mesh. Every rank of the job makes one, and has tokens of its own.

    Each run of `ep * width` ranks holds one set of the experts: `ep` deals them out, and `width` splits each one's
    intermediate size. `wire`, `chunks` and `capacity` are those of `expert_parallel`.

    mesh: in place of `device_type`, the ranks to arrange, such as one pipeline stage's. It has one dimension, or
        replicate x shard as for HSDP, where the experts are laid out inside the second.
    """

    def __init__(
        self,
        device_type: str | None = None,
        ep: int = 1,
        *,
        width: int = 1,
        wire: Wire = "auto",
        chunks: int = 1,
        capacity: float | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        if not is_distributed():
            raise RuntimeError("Layout needs a process group: call torch.distributed.init_process_group first")
        if mesh is not None:
            check_mesh(mesh)
            select_device(mesh.device_type)
        elif isinstance(device_type, str):
            select_device(device_type)
        else:
            raise TypeError(f'device_type is {device_type!r}, but must be a string such as "cuda"; or pass mesh=')
        shape = (dist.get_world_size(),) if mesh is None else tuple(mesh.shape)
        options = {"ep": ep, "width": width, "wire": wire, "chunks": chunks, "capacity": capacity}
        check_same("the Layout", {"device_type": device_type, **options, "the shape of mesh": shape})
        check_options(wire, chunks, capacity)
        _check_degrees(shape, ep, width)
        if mesh is not None and device_type not in (None, mesh.device_type):
            raise ValueError(f"device_type is {device_type!r}, but mesh is on {mesh.device_type!r}: leave it out")
        self.ep, self.width, self.wire, self.chunks, self.capacity = ep, width, wire, chunks, capacity
        self.world = init_device_mesh(str(device_type), shape, mesh_dim_names=("world",)) if mesh is None else mesh
        self._group = group_of(self.world)
        self.mesh = split_for_experts(self.world, ep, width)
        self._replicas = ("replicate", "data")[-self.world.ndim :]  # the dimensions along which experts repeat
        # A pipeline stage may have dense layers alone, but a whole model must have experts.
        self._expects_experts = ep * width > 1 and self.world.size() == dist.get_world_size()
        self._watches: list[RemovableHandle] = []

    def fully_shard(
        self, module: nn.Module, *, gather: Literal["floats", "mxfp8"] = "floats", **options: Any
    ) -> nn.Module:
        """`torch.distributed.fsdp.fully_shard`, whose options it takes: call it on each block and then on the model.

        Experts are sharded over their ranks and then over the data dimension; all else over all ranks.

        gather: "mxfp8" gathers the routed experts that this call shards as codes, as `gather_mxfp8` describes.
        """
        check_same("Layout.fully_shard's arguments", {"gather": gather}, self._group)
        checks.check_choice("gather", gather, ("floats", "mxfp8"))
        as_codes = _new_experts(module) if gather == "mxfp8" else {}
        self._deal_experts(module, tied_ok=False)
        found = [experts for experts in _new_experts(module).values() if sharded_parameters(experts)]
        # The routing weights are an input of the experts, and must not be rounded on the way in.
        policy = options.get("mp_policy") or MixedPrecisionPolicy()
        of_experts = options | {
            "mp_policy": dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None),
            "reshard_after_forward": options.get("reshard_after_forward") is not False,
        }
        for experts in found:
            _fully_shard(experts, self.mesh[self._replicas], of_experts)
        if module not in found:
            _fully_shard(module, self.world, options)
        gather_experts(module, as_codes)
        if self._expects_experts:  # a later call may still bring some
            self._watches.append(module.register_forward_pre_hook(self._refuse_without_experts, prepend=True))
        return module

    def ddp(self, model: nn.Module, **options: Any) -> DistributedDataParallel:
        """Wraps the whole model in `DistributedDataParallel`, whose options it takes."""
        self._deal_experts(model, tied_ok=True)
        if self._expects_experts:
            self._refuse_without_experts(model)
        under_fsdp = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
        of_fsdp = {key for name in under_fsdp for key, _ in model.get_submodule(name).named_parameters(name)}
        sharded = {name: parameter for name, parameter in sharded_parameters(model).items() if name not in of_fsdp}
        hide_from_ddp(model, [*sharded, *of_fsdp])
        meshes = [self.mesh[name] for name in self._replicas if self.mesh[name].size() > 1]
        experts = list(dict.fromkeys(sharded.values())) if meshes else []
        for replicas in meshes:
            for parameter in experts:
                # Like DDP, start the replicas equal even if the ranks' seeds differ.
                assert isinstance(parameter, DTensor)
                dist.broadcast(parameter.to_local().detach(), group=replicas.get_group(), group_src=0)
        options.setdefault("process_group", self._group)
        wrapped, hook = DistributedDataParallel(model, **options), functools.partial(_hook_anew, experts, meshes, [])
        if experts:
            hook()
            wrapped.register_forward_pre_hook(hook)
        return wrapped

    def shard_experts(self, experts: nn.Module) -> None:
        """Leaves this rank only its share of one layer's experts, ahead of `fully_shard` or `ddp` on the model."""
        if self.ep * self.width < self.world.size():
            self.fully_shard(experts, reshard_after_forward=True)
        else:
            self._deal_experts(experts, tied_ok=False)

    def _deal_experts(self, module: nn.Module, tied_ok: bool) -> None:
        found = unsharded_experts(module) if self.ep * self.width > 1 else {}
        check_same("the model", describe(module), self._group)
        with together(ValueError, self._group):
            if self.ep * self.width > 1:
                _refuse_unknown_experts(module, found.values())
            if not tied_ok:
                _refuse_ties(module, found)
        if found:
            mesh = self.mesh["expert", "width"] if self.width > 1 else self.mesh["expert"]
            expert_parallel(
                module, mesh, wire=self.wire, chunks=self.chunks, split_width=self.width > 1, capacity=self.capacity
            )
        if sharded_parameters(module):
            self._expects_experts = False
            while self._watches:
                self._watches.pop().remove()
        pool_balance(module, self._group)

    def _refuse_without_experts(self, module: nn.Module, *_: object) -> None:
        raise ValueError(
            f"ep * width is {self.ep * self.width}, but Layout has found no experts in {type(module).__name__}. "
            f"{KNOWN}. For any other model, leave ep and width at 1"
        )


def _check_degrees(shape: tuple[int, ...], ep: int, width: int) -> None:
    checks.check_size("ep", ep, 1, checks.MAX_EXPERTS)
    checks.check_size("width", width, 1, checks.MAX_WIDTH)
    if len(shape) > 2:
        raise ValueError(
            f"mesh has {len(shape)} dimensions, but must have one, or two for HSDP: "
            'pass the part that this rank\'s stage is sharded over, such as mesh["replicate", "shard"]'
        )
    if shape[-1] % (ep * width):
        degree = f"ep is {ep}" if width == 1 else f"ep * width is {ep * width}"
        where = " in the last dimension of mesh" * (len(shape) - 1)
        raise ValueError(f"{degree}, but must divide the number of ranks{where}, {shape[-1]}")


def _new_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Those that no earlier call has given to FSDP2."""
    taken = {inner for outer in model.modules() if isinstance(outer, FSDPModule) for inner in outer.modules()}
    return {name: experts for name, experts in routed_experts(model).items() if experts not in taken}


def _refuse_unknown_experts(model: nn.Module, known: Collection[nn.Module]) -> None:
    """Goes by the name that frameworks give their routed experts."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] != "experts" or any(inner in known for inner in module.modules()):
            continue
        if {isinstance(parameter, DTensor) for parameter in module.parameters()} == {False}:
            raise ValueError(
                f"{name} is a {type(module).__name__}, which Layout cannot spread over ranks. {KNOWN}. "
                "To shard it as a dense layer, give it to torch's fully_shard first, or leave ep and width at 1"
            )


def _refuse_ties(model: nn.Module, experts: dict[str, nn.Module]) -> None:
    held_by = holders(model)
    for prefix, module in experts.items():
        for name, parameter in module.named_parameters(prefix):
            if len(held_by[parameter]) > 1 or was_sharded(parameter):
                raise ValueError(
                    f"{name} is tied to another layer's parameter, but FSDP2 gathers each layer's experts on their "
                    "own and cannot keep the tie: use Layout.ddp"
                )


@torch.compiler.disable
def _hook_anew(experts: list[nn.Parameter], meshes: list[DeviceMesh], hooks: list[RemovableHandle], *_: object) -> None:
    """Before each forward pass, since a DTensor loses its hooks when its module is moved, cast or copied."""
    while hooks:
        hooks.pop().remove()
    for parameter in filter(lambda each: each.requires_grad, experts):
        hooks.append(parameter.register_post_accumulate_grad_hook(functools.partial(_average, meshes)))
        rearm_hooks(parameter)


@torch.no_grad()
def _average(meshes: list[DeviceMesh], parameter: Tensor) -> None:
    """What earlier micro-batches left in the gradient is the same on all these ranks, so it stays as it is."""
    assert isinstance(parameter.grad, DTensor)
    for replicas in meshes:
        dist.all_reduce(parameter.grad.to_local().div_(replicas.size()), group=replicas.get_group())


def _fully_shard(module: nn.Module, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    def even_dim(parameter: Tensor) -> Shard:
        """FSDP2 pads dimension 0 to a multiple of the ranks, which would multiply the size of a few large experts."""
        shape = parameter.to_local().shape if isinstance(parameter, DTensor) else parameter.shape
        even = [dim for dim, size in enumerate(shape) if size % mesh.shape[-1] == 0]
        whole_tiles = [dim for dim in even if keeps_tiles_whole(shape, dim, mesh.shape[-1])]
        even = [] if isinstance(local(parameter), TrainableCodes) else even  # their tiles cannot be cut
        return Shard((whole_tiles or even or [0])[0] if len(shape) > 2 else 0)

    arguments: dict[str, Any] = {"shard_placement_fn": even_dim} | options
    fully_shard(module, mesh=mesh, **arguments)
