"""`expert_parallel`: spreads a model's experts over the ranks of a mesh."""

import itertools
import math
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_mx import checks
from moe_mx.kernels.activations import Activation
from moe_mx.nn.experts import Experts
from moe_mx.nn.router import Router
from moe_mx.parallel.agreement import check_same, gather, together
from moe_mx.parallel.balance import RankPool, join
from moe_mx.parallel.ddp import hide_from_ddp
from moe_mx.parallel.exchange.schedule import Placement
from moe_mx.parallel.finding import described_mlp, routed_experts
from moe_mx.parallel.forward import ShardedForward, exchange_obstacle
from moe_mx.parallel.meshes import check_current_gpu, check_mesh, group_of
from moe_mx.parallel.parameters import broken_tie, shard_parameters

Wire = Literal["auto", "mxfp8", "bf16"]
MAX_CHUNKS = 64

_layers = itertools.count()


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), ShardedForward)


def sharded_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    modules = ((name, module) for name, module in model.named_modules() if _is_sharded(module))
    return {key: parameter for name, module in modules for key, parameter in module.named_parameters(name)}


def unsharded_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in routed_experts(model).items() if not _is_sharded(module)}


def describe(model: nn.Module) -> dict[str, object]:
    """What must be the same about a model on every rank."""
    facts: dict[str, object] = {name: (list(p.shape), p.dtype, p.requires_grad) for name, p in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, Router):
            facts[name] = module.extra_repr(), module.normalize, module.balance_rate
        elif mlp := described_mlp(module):
            activation = mlp.activation if isinstance(mlp.activation, Activation) else "a function"
            facts[f"the config of {name or 'the experts'}"] = mlp.config
            facts[f"the activation of {name or 'the experts'}"] = activation
    return facts


def check_options(wire: str, chunks: int, capacity: float | None) -> None:
    checks.check_choice("wire", wire, ("auto", "mxfp8", "bf16"))
    checks.check_size("chunks", chunks, 1, MAX_CHUNKS)
    if capacity is not None:
        if isinstance(capacity, bool) or not isinstance(capacity, int | float) or not 0 < capacity < math.inf:
            raise ValueError(f"capacity is {capacity!r}, but must be None or a finite number above 0, such as 1.5")
        if chunks > 1:
            raise ValueError(f"chunks is {chunks}, but must be 1 with a capacity")


def expert_parallel(
    module: nn.Module,
    mesh: DeviceMesh,
    *,
    wire: Wire = "auto",
    chunks: int = 1,
    split_width: bool = False,
    capacity: float | None = None,
) -> nn.Module:
    """Shards every set of routed experts in `module` over `mesh`, in place, as DTensors. Returns `module`.

    Every rank calls it, holding the same weights, before the optimizer is made. Each then calls the module with its
    own tokens. The experts' gradients are means over the mesh, as data parallelism makes all others.

    wire: how tokens and output gradients travel. "bf16" leaves them in the compute dtype. "auto" is "mxfp8" for
        experts that would quantize them anyway.
    chunks: cuts each rank's tokens into this many messages, so that some travel while others are computed on.
    split_width: the mesh's last dimension splits each expert's intermediate width. If the mesh has two, the first
        deals out the experts.
    capacity: sends messages of a fixed size, this many times an even share, so that the layer has no host sync. All
        ranks must then pass equally many tokens. A token that does not fit gets NaN: see `capacity_needed`.
    """
    group = _group_of(mesh, split_width)
    check_current_gpu(module)
    width = mesh.size(mesh.ndim - 1) if split_width else 1
    owners = mesh.size() // width
    with together(ValueError, group):
        check_options(wire, chunks, capacity)
        found = unsharded_experts(module)
        _check_experts(module, found, mesh, width if split_width else None, chunks, capacity)
    options = {"wire": wire, "chunks": chunks, "split_width": split_width, "capacity": capacity}
    check_same("the arguments of expert_parallel", describe(module) | options, group)

    numbers = next(iter(gather([next(_layers) for _ in found], group).values()))
    for number, experts in zip(numbers, found.values(), strict=True):
        placement = Placement(
            group.group_name, group.rank(), len(experts.get_parameter("down_proj")), owners, width, chunks
        )
        shard_parameters(experts, mesh, split_width)
        needed = torch.zeros((), dtype=torch.float32, device=mesh.device_type)
        vars(experts)["forward"] = ShardedForward(experts, placement, wire, capacity, number, needed)
    join(module, RankPool(group, chosen=mesh.size() == dist.get_world_size()))
    # On a smaller mesh the experts have replicas, whose gradients only `Layout.ddp` averages.
    if mesh.size() == dist.get_world_size():
        hide_from_ddp(module, sharded_parameters(module))
    return module


def capacity_needed(module: nn.Module, group: dist.ProcessGroup | None = None) -> float:
    """The least `capacity` that would have held every call of the sharded experts in `module` since it was last read.

    Every rank of `group`, by default the world, calls it, and it waits for the GPU. It works without a capacity too.
    """
    needed = [0.0]
    for experts in filter(_is_sharded, module.modules()):
        forward = vars(experts)["forward"]
        needed += forward.needed_on_host, forward.needed_on_device.item()
        forward.needed_on_host = 0.0
        forward.needed_on_device.zero_()
    most, layers = map(max, zip(*gather((max(needed), len(needed) // 2), group).values(), strict=True))
    if not layers:
        raise ValueError(f"{type(module).__name__} holds no sharded experts on any rank: call expert_parallel first")
    return most


def _group_of(mesh: DeviceMesh, split_width: bool) -> dist.ProcessGroup:
    check_mesh(mesh)
    if mesh.ndim > (2 if split_width else 1):
        raise ValueError(
            f"mesh has {mesh.ndim} dimensions, but must have one, or two with split_width=True: "
            'pass the part that holds the experts, such as mesh["expert"]'
        )
    return group_of(mesh)


def _check_experts(
    module: Any, found: dict[str, nn.Module], mesh: DeviceMesh, width: int | None, chunks: int, capacity: float | None
) -> None:
    if not found:
        raise ValueError(
            f"{type(module).__name__} holds no experts that are left to shard: module must be or contain a "
            "moe_mx.Experts, a moe_mx.MoE or the experts of a transformers model"
        )
    adapted = {inner.get_base_layer() for inner in module.modules() if type(inner).__name__ == "ParamWrapper"}
    for name, experts in found.items():
        mlp = described_mlp(experts)
        obstacle = _obstacle(experts, mesh.size() // (width or 1)) or exchange_obstacle(mlp, chunks, capacity)
        if mlp is None and experts in adapted:
            obstacle = "PEFT adds its update to the whole of its weights: call moe_mx.convert first"
        if obstacle := obstacle or (None if width is None else _width_obstacle(experts, width)):
            raise ValueError(f"cannot shard {name or type(experts).__name__}: {obstacle}")
    if obstacle := broken_tie(module, found.values(), mesh, width is not None):
        raise ValueError(f"cannot shard the experts of {type(module).__name__}: {obstacle}")


def _obstacle(experts: nn.Module, owners: int) -> str | None:
    parameters = dict(experts.named_parameters())
    if "forward" in vars(experts):
        return "another library has replaced its forward"
    if any(isinstance(parameter, DTensor) for parameter in parameters.values()):
        return "its parameters are DTensors already: call expert_parallel before fully_shard"
    if "down_proj" not in parameters:
        return "it has no parameter down_proj"
    count = len(parameters["down_proj"])
    for name, parameter in parameters.items():
        if "." in name or parameter.ndim not in (2, 3) or len(parameter) != count:
            return f"its parameter {name} does not have one entry for each expert"
    if count % owners:
        return f"its {count} experts do not divide among {owners} ranks"
    return None


def _width_obstacle(experts: Any, width: int) -> str | None:
    with torch.no_grad():
        mlp = experts.mlp() if isinstance(experts, Experts) else described_mlp(experts)
    if mlp is not None and mlp.up.codes is not None:
        return "split_width needs experts of floats, but these hold codes"
    halves = mlp and isinstance(mlp.activation, Activation) and mlp.activation.gated and not mlp.activation.interleaved
    if not (mlp and halves and mlp.up.bias is None and mlp.up.master is experts.gate_up_proj):
        return "split_width needs a gated moe_mx.Activation, no biases, and gate_up_proj [E, 2 I, H] with gate first"
    if (intermediate := mlp.down.shape[2]) % width:
        return f"its intermediate size, {intermediate}, does not divide among {width} ranks"
    return None
