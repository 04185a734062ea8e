"""Replaces the parameters of experts by DTensors. Parameters that were tied stay tied."""

import weakref
from collections.abc import Collection

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

# Each whole parameter's shard, for a layer that a later call shards. An entry dies with the whole parameter.
_shards = WeakIdKeyDictionary()


def _placements(mesh: DeviceMesh, split_width: bool) -> tuple[Placement, ...]:
    return (*[Shard(0)] * (mesh.ndim - 1), Shard(2 if split_width else 0))


def was_sharded(parameter: nn.Parameter) -> bool:
    """Whether another layer, which had this parameter too, now holds a shard of it."""
    return parameter in _shards


def holders(model: nn.Module) -> dict[nn.Parameter, list[nn.Module]]:
    """The modules that hold each parameter."""
    found: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            found.setdefault(parameter, []).append(module)
    return found


def broken_tie(model: nn.Module, experts: Collection[nn.Module], mesh: DeviceMesh, split_width: bool) -> str | None:
    """Why sharding these experts would leave two copies of one parameter, if it would."""
    held_by = holders(model)
    for module in experts:
        for name, parameter in module.named_parameters(recurse=False):
            if others := [other for other in held_by[parameter] if other not in experts]:
                return f"{name} is tied to a parameter of a {type(others[0]).__name__}, which is not sharded with it"
            if was_sharded(parameter):
                shard = _shards[parameter]()
                if shard is None or (shard.device_mesh, shard.placements) != (mesh, _placements(mesh, split_width)):
                    return f"{name} is tied to a parameter that has been sharded in another way"
    return None


def shard_parameters(experts: nn.Module, mesh: DeviceMesh, split_width: bool) -> None:
    for name, parameter in list(experts.named_parameters()):
        vars(parameter)["moe_mx_replaced_by"] = "expert_parallel"  # tells an optimizer that was made too early
        if was_sharded(parameter):
            experts.register_parameter(name, _shards[parameter]())
            continue
        whole = parameter.detach()
        if split_width and name == "gate_up_proj":
            whole = whole.unflatten(1, (2, -1))  # so that a rank holds the same rows of gate and up
        # The clone lets the other ranks' experts be freed.
        shard = distribute_tensor(whole, mesh, _placements(mesh, split_width), src_data_rank=None).clone()
        experts.register_parameter(name, nn.Parameter(shard, parameter.requires_grad))
        _shards[parameter] = weakref.ref(experts.get_parameter(name))
