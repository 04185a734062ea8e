"""Optimizers' state by parameter name, so that it fits any layout and any grouping of the parameters."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_mx.parallel.checkpoint.index import CheckpointError, Index
from moe_mx.parallel.checkpoint.pieces import held

Optimizers = Optimizer | Sequence[Optimizer] | None

# These describe the process, not the run, so a load leaves them as they are.
LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def listed(optimizer: Optimizers) -> list[Optimizer]:
    if optimizer is None:
        return []
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers:
        if not hasattr(each, "param_groups"):
            raise CheckpointError(
                f"optimizer holds a {type(each).__name__}, but must be an optimizer or a list of them"
            )
    return optimizers


def _key(name: str, field: str) -> str:
    return f"optimizer/{name}/{field}"


def _named(optimizer: Optimizer, model: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, int]]:
    """Each parameter with its name and its group's number. A tied parameter takes its first name."""
    names = {id(tensor): name for name, tensor in reversed(list(model.items()))}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise CheckpointError(
                    f"the optimizer holds a parameter of shape {list(parameter.shape)} that the model does not: "
                    "make the optimizer after sharding the model"
                )
            yield names[id(parameter)], parameter, number


def flatten(optimizers: list[Optimizer], model: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the state's tensors, and everything else as plain values."""
    tensors: dict[str, Tensor] = {}
    groups: list[dict[str, Any]] = []
    parameters: dict[str, Any] = {}
    for optimizer in optimizers:
        first, earlier = len(groups), set(parameters)
        for options in optimizer.param_groups:
            groups.append({key: _plain(value) for key, value in options.items() if key not in LOCAL_OPTIONS})
        for name, parameter, group in _named(optimizer, model):
            if name in earlier:
                raise CheckpointError(f"two optimizers train {name}, but a checkpoint holds one state a parameter")
            state = optimizer.state.get(parameter, {})
            fields = [field for field, value in state.items() if isinstance(value, Tensor)]
            tensors |= {_key(name, field): state[field] for field in fields}
            others = {field: value for field, value in state.items() if field not in fields}
            kind = type(optimizer).__name__
            parameters[name] = {"type": kind, "group": first + group, "tensors": fields, "values": others}
    return tensors, {"groups": groups, "parameters": parameters}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def merge(of_ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The plain values of all ranks as one. Pipeline stages train different parameters."""
    groups: list[dict[str, Any]] = []
    parameters: dict[str, Any] = {}
    for values in of_ranks:
        if new := {name: entry for name, entry in values["parameters"].items() if name not in parameters}:
            parameters |= {name: entry | {"group": len(groups) + entry["group"]} for name, entry in new.items()}
            groups += values["groups"]
    return {"groups": groups, "parameters": parameters}


def _entry(name: str, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    entries, kind = saved.get("parameters"), type(optimizer).__name__
    if entries and name not in entries:
        raise CheckpointError(f"the optimizer trains {name}, but the checkpoint's optimizer did not")
    if not entries or entries[name]["type"] != kind:
        found = f"the state of {entries[name]['type']}" if entries else "no optimizer state"
        raise CheckpointError(
            f"for {name} the checkpoint has {found}, but optimizer is {kind}: "
            "pass optimizer=None to load the weights alone"
        )
    return entries[name]


def prepare(
    optimizer: Optimizer, model: Mapping[str, Tensor], index: Index
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns tensors to load into, and the argument for `optimizer.load_state_dict` that holds them."""
    tensors, states = {}, {}
    groups = optimizer.state_dict()["param_groups"]
    options: dict[int, dict[str, Any]] = {}
    for position, (name, parameter, group) in enumerate(_named(optimizer, model)):
        entry = _entry(name, optimizer, index.optimizer)
        saved_options = index.optimizer["groups"][entry["group"]]
        if options.setdefault(group, saved_options) != saved_options:
            raise CheckpointError(f"{name} was saved with other hyperparameters than the rest of its group, {group}")
        state = dict(entry["values"])
        for field in entry["tensors"]:
            key = _key(name, field)
            dtype, shape, _ = index.tensors[key]
            own = optimizer.state.get(parameter, {}).get(field)
            like = own if isinstance(own, DTensor) else parameter
            sharded_alike = shape == held(name, like).shape and field != "step"
            empty = torch.zeros_like(like, dtype=dtype) if sharded_alike else torch.zeros(shape, dtype=dtype)
            state[field] = tensors[key] = empty
        if state:
            states[position] = state
    for group, values in options.items():
        groups[group] |= {key: _like(groups[group].get(key), value) for key, value in values.items()}
    return tensors, {"state": states, "param_groups": groups}


def _like(current: Any, value: Any) -> Any:
    """JSON knows neither tuples nor tensors."""
    if isinstance(current, Tensor):
        return current.new_tensor(value)
    return tuple(value) if isinstance(current, tuple) else value
