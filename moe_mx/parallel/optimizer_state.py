"""An optimizer's state by parameter name, so that it fits any layout and any grouping of the parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.optim import Optimizer

from moe_mx.parallel.planners import held
from moe_mx.parallel.storage import CheckpointError

# These describe the process, not the run, so a load leaves them as they are.
LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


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


def flatten(optimizer: Optimizer, model: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the state's tensors, and everything else as plain values."""
    groups = [
        {key: _plain(value) for key, value in group.items() if key not in LOCAL_OPTIONS}
        for group in optimizer.param_groups
    ]
    tensors: dict[str, Tensor] = {}
    parameters = {}
    for name, parameter, group in _named(optimizer, model):
        state = optimizer.state.get(parameter, {})
        fields = [field for field, value in state.items() if isinstance(value, Tensor)]
        tensors |= {_key(name, field): state[field] for field in fields}
        others = {field: value for field, value in state.items() if field not in fields}
        parameters[name] = {"group": group, "tensors": fields, "values": others}
    return tensors, {"type": type(optimizer).__name__, "groups": groups, "parameters": parameters}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def prepare(
    optimizer: Optimizer, model: Mapping[str, Tensor], saved: dict[str, Any], stored: dict[str, TensorStorageMetadata]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns tensors to load into, and the argument for `optimizer.load_state_dict` that holds them."""
    if saved.get("type") != type(optimizer).__name__:
        found = f"the state of {saved['type']}" if saved else "no optimizer state"
        raise CheckpointError(
            f"the checkpoint has {found}, but optimizer is {type(optimizer).__name__}: "
            "pass optimizer=None to load the weights alone"
        )
    tensors, states = {}, {}
    groups = optimizer.state_dict()["param_groups"]
    options: dict[int, dict[str, Any]] = {}
    for position, (name, parameter, group) in enumerate(_named(optimizer, model)):
        if name not in saved["parameters"]:
            raise CheckpointError(f"the optimizer trains {name}, but the checkpoint's optimizer did not")
        entry = saved["parameters"][name]
        if options.setdefault(group, saved["groups"][entry["group"]]) != saved["groups"][entry["group"]]:
            raise CheckpointError(f"{name} was saved with other hyperparameters than the rest of its group, {group}")
        state = dict(entry["values"])
        for field in entry["tensors"]:
            key = _key(name, field)
            shape, dtype = stored[key].size, stored[key].properties.dtype
            sharded_alike = shape == held(name, parameter).shape and field != "step"
            empty = torch.zeros_like(parameter, dtype=dtype) if sharded_alike else torch.zeros(shape, dtype=dtype)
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
