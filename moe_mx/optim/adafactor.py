"""`TileAdafactor`."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from moe_mx import checks
from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.kernels.updates import Rates
from moe_mx.optim import tiles
from moe_mx.torch_internals import TakesLossScale, rearm_hooks

VERSION = 1


class TileAdafactor(TakesLossScale, Optimizer):
    """Adafactor, factored and clipped within each 128 x 128 tile. For experts its state is 1/16 byte a weight.

    It trains float32, bfloat16 and trainable codes, and rounds at random, so that small updates add up. The rounding
    follows from the state alone. A tile whose gradient is zero or not finite keeps its weights and its state.

    lr, weight_decay: as in AdamW. beta: AdamW's second.
    momentum: AdamW's first beta, for all but stacks of matrices such as experts. It takes a copy of those parameters.
    in_backward: steps each parameter as soon as its gradient is complete, and frees that gradient, so there is none
        to accumulate, clip or unscale. Call `step` after each backward pass all the same. With several ranks, what is
        not sharded over all of them, in whole tiles, waits for `step`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        beta: float = 0.95,
        in_backward: bool = False,
    ) -> None:
        self._begin()
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "beta": beta}
        super().__init__(params, defaults | {"in_backward": in_backward, "version": VERSION})
        self._check_ranks()

    def _begin(self) -> None:
        self._skipped: dict[torch.device, Tensor] = {}
        self._stepped: set[Tensor] = set()  # in backward, since the last `step`
        self._trained = -1  # how many parameters the last `step` had gradients for

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "_stepped" not in vars(self)
        super().__setstate__(state)
        if is_copy:
            self._begin()
            for position in range(len(self.param_groups)):
                self._watch(position)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        try:
            for parameter in filter(lambda each: each.requires_grad, param_group["params"]):
                _check_parameter(parameter)
        except TypeError:
            self.param_groups.pop()
            raise
        for number, parameter, group in self._numbered():
            if group is param_group and parameter.requires_grad and not parameter.is_meta:
                self.state[parameter] = tiles.new_state(parameter, number, group["momentum"] > 0)
        self._watch(len(self.param_groups) - 1)

    def _numbered(self) -> Iterator[tuple[int, Tensor, dict[str, Any]]]:
        pairs = ((parameter, group) for group in self.param_groups for parameter in group["params"])
        return ((number, *pair) for number, pair in enumerate(pairs))

    def _watch(self, position: int) -> None:
        """The hooks end with the optimizer."""
        group, hook = self.param_groups[position], functools.partial(_in_backward, weakref.ref(self), position)
        for parameter in group["params"] if group["in_backward"] else ():
            if parameter.requires_grad:
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def _check_ranks(self) -> None:
        early = [parameter for _, parameter, group in self._numbered() if group["in_backward"]]
        if early and not any(map(_is_complete_in_backward, early)):
            raise ValueError(
                f"in_backward is True, but must be False here: on {_ranks()} ranks, each of these gradients may still "
                "have to be reduced after backward has made it, as under DDP. Only parameters that expert_parallel or "
                "fully_shard spread over all ranks can step in backward"
            )

    def _check_in_use(self, stepped: set[Tensor]) -> None:
        """A parameter that its module has replaced gets no gradient, and nothing steps the new one."""
        for _, parameter, _ in self._numbered():
            call = getattr(parameter, "moe_mx_replaced_by", None)
            if call and parameter.grad is None and parameter not in stepped:
                raise RuntimeError(
                    f"{call} has replaced a parameter of shape {list(parameter.shape)} that this optimizer holds, so "
                    "those experts would not be trained: make the optimizer after that call"
                )

    def _update(self, parameter: Tensor, group: dict[str, Any], unseen: bool = False) -> None:
        grad, state = parameter.grad, self.state[parameter]
        assert grad is not None
        _check_parameter(parameter)
        if grad.layout != torch.strided:
            raise TypeError("a gradient is sparse, but TileAdafactor needs dense ones: pass sparse=False to its module")
        rates = Rates(float(group["lr"]), float(group["weight_decay"]), float(group["momentum"]), float(group["beta"]))
        if not state:
            state |= tiles.new_state(parameter, next(n for n, each, _ in self._numbered() if each is parameter), False)
        device = grad.device
        if state["steps"].device != device:  # the model has moved
            state |= {field: x.to(device) for field, x in state.items()}
        if "velocity" in state:
            if state["velocity"].dtype != parameter.dtype:  # or has been cast
                state["velocity"] = state["velocity"].to(parameter.dtype)
        elif rates.momentum and tiles.takes_momentum(parameter):
            state["velocity"] = tiles.new_velocity(parameter)
        if device not in self._skipped:
            self._skipped[device] = torch.zeros(1, dtype=torch.int64, device=device)
        tiles.step(parameter.data if unseen else parameter, grad, state, self._skipped[device], rates)

    @torch.no_grad()
    def _step_early(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if not _is_complete_in_backward(parameter):
            return None if self._stepped else self._check_ranks()  # the process group may be newer than the optimizer
        if parameter in self._stepped:
            raise RuntimeError(
                "a parameter got a second gradient before step(), but in_backward=True has already stepped it by the "
                "first. Call step() after each backward pass. To accumulate gradients, or to use a layer twice under "
                "reentrant checkpointing, pass in_backward=False. If you have a newer optimizer, delete the old one, "
                "and its scheduler or trainer"
            )
        if parameter.grad is None:
            raise RuntimeError(
                "in_backward=True found a gradient gone: another optimizer that steps in backward may still hold "
                "this parameter. Delete that one, and its scheduler"
            )
        self._update(parameter, group, unseen=_is_part(parameter))
        self._stepped.add(parameter)
        parameter.grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        stepped, self._stepped = self._stepped, set()
        increment_version(filter(_is_part, stepped))
        waiting = [(parameter, group) for _, parameter, group in self._numbered() if parameter.grad is not None]
        if any(parameter in stepped for parameter, _ in waiting):
            raise RuntimeError(
                "a parameter has a gradient that was set after in_backward=True had stepped it, as DDP does: "
                "pass in_backward=False"
            )
        if len(stepped) + len(waiting) != self._trained:
            self._check_in_use(stepped)
            self._trained = len(stepped) + len(waiting)
        if (factor := self.unscaling()) is not None:
            if stepped:
                raise RuntimeError(
                    "GradScaler cannot unscale or skip a step that in_backward=True has taken: train in bfloat16 "
                    "without it, or pass in_backward=False"
                )
            for parameter, _ in waiting:
                local(parameter.grad).mul_(factor.to(parameter.device, non_blocking=not parameter.is_cpu))
        for parameter, group in waiting:
            self._update(parameter, group)
            rearm_hooks(parameter)  # as the experts' forward does, unless it is compiled
        return loss

    def skipped_tiles(self) -> Tensor:
        """How often this object has passed over a tile whose gradient was not finite, on this rank.

        The count stays on the device, so only reading it waits for the GPU.
        """
        counts = list(self._skipped.values()) or [torch.zeros(1, dtype=torch.int64)]
        return torch.cat([count.to(counts[0].device) for count in counts]).sum()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the state to each parameter's dtype. `in_backward` stays as it is."""
        saved_groups = state_dict["param_groups"]
        if (versions := {group.get("version") for group in saved_groups}) != {VERSION}:
            raise ValueError(
                f"state_dict has version {', '.join(map(str, versions))}, but must be a TileAdafactor's of version "
                f"{VERSION}: use the release that wrote it, or start this optimizer afresh"
            )
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("state_dict has other groups of parameters, but must have those of this optimizer")
        states, keys = {}, (key for group in saved_groups for key in group["params"])
        for key, (number, parameter, _) in zip(keys, self._numbered(), strict=True):
            if saved := state_dict["state"].get(key):
                states[parameter] = tiles.new_state(parameter, number, "velocity" in saved)
                for field, own in states[parameter].items():
                    if saved[field].shape != own.shape or (saved[field].dtype != own.dtype and field != "velocity"):
                        raise ValueError(
                            f"{field} of parameter {key} is {saved[field].dtype} {list(saved[field].shape)} in "
                            f"state_dict, but must be {own.dtype} {list(own.shape)}"
                        )
                    tiles.fill(own, saved[field])
        pairs = zip(saved_groups, self.param_groups, strict=True)
        groups = [own | saved | {"in_backward": own["in_backward"]} for saved, own in pairs]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(states)


def _in_backward(optimizer: weakref.ref[TileAdafactor], position: int, parameter: Tensor) -> None:
    if (alive := optimizer()) is not None and alive.param_groups[position]["in_backward"]:
        alive._step_early(parameter, alive.param_groups[position])


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _is_complete_in_backward(parameter: Any) -> bool:
    """Whether its gradient needs no other rank once it is accumulated. FSDP2 reduces before it runs the hooks."""
    if not hasattr(parameter, "device_mesh"):
        return _ranks() == 1
    reduced = parameter.grad is None or parameter.grad.placements == parameter.placements
    return reduced and parameter.device_mesh.size() == _ranks() and not tiles.cuts_tiles(parameter)


def _is_part(parameter: Tensor) -> bool:
    """Autograd takes a write to a part of a tensor for a write to all its parts, so it is told only after backward."""
    return type(parameter) is torch.nn.Parameter and parameter.untyped_storage().nbytes() > parameter.nbytes


def _check_parameter(parameter: Tensor) -> None:
    if parameter.dtype not in (torch.float32, torch.bfloat16) and not isinstance(local(parameter), TrainableCodes):
        raise TypeError(
            f"a parameter of shape {list(parameter.shape)} has dtype {parameter.dtype}, but TileAdafactor trains "
            "float32, bfloat16 and trainable codes: cast the model"
        )


def _check_options(group: dict[str, Any]) -> None:
    for name, end in (("lr", math.inf), ("weight_decay", math.inf), ("momentum", 1), ("beta", 1)):
        if isinstance(value := group[name], bool) or not isinstance(value, int | float | Tensor):
            raise TypeError(f"{name} is {value!r}, but must be a number")
        if not 0 <= value < end:
            raise ValueError(f"{name} is {value}, but must be at least 0 and below {end}")
    checks.check_choice("in_backward", group["in_backward"], (True, False))
