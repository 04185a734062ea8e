"""Keeping the experts' loads even: the state that it takes, and how that survives what is done to a module."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.nn import router_losses
from moe_mx.nn.on_backward import CarryLoss, CountLoad, ShareFactor
from moe_mx.torch_internals import SeesCastsAndState, times_changed

# The buffers that no checkpoint holds.
TRANSIENT = ("load", "latest_losses", "loss_factor")
# Unlike ids, these are the same in each run, so that a compiled graph which holds one is found in torch's cache.
_numbers = itertools.count(1)


class Pool(Protocol):
    """The ranks whose tokens are balanced together."""

    size: int
    chosen: bool  # whether they are known to be all that hold copies of the layer

    def sum(self, counts: Tensor) -> Tensor: ...


def check_rate(name: str, rate: object) -> None:
    if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
        raise ValueError(f"{name} is {rate!r}, but must be a number that is 0 or more")


class Balancer(SeesCastsAndState):
    """The half of a `Router` that does not depend on how experts are chosen. `MoE` documents its arguments."""

    bias: Tensor | None
    load: Tensor  # of this rank's tokens
    latest_losses: Tensor  # their weighted sum, then each of `loss_rates`. None without losses, like `loss_factor`
    loss_factor: Tensor

    # Pickles from before an option existed find its default here.
    balance_over: Literal["micro_batch", "step"] = "micro_batch"
    sequence_loss_rate = z_loss_rate = 0.0
    keeps_float32 = False  # whether casts leave the parameters alone, as they do the buffers
    pool: Pool | None = None
    set_factor: float | None = None
    # As `add_router_losses` found them: the writes to `latest_losses`, and whether only other layers had new ones.
    noted = 0, False

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        balance: Literal["loss", "bias"] | None,
        balance_rate: float | None,
        balance_over: Literal["micro_batch", "step"],
        sequence_loss_rate: float,
        z_loss_rate: float,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        checks.check_size("top_k", top_k, 1, num_experts)
        checks.check_choice("balance", balance, ("loss", "bias", None))
        checks.check_choice("balance_over", balance_over, ("micro_batch", "step"))
        if balance_over == "step" and balance is None:
            raise ValueError('balance_over is "step", but nothing is balanced: pass balance="loss" too')
        if balance_rate is None:
            balance_rate = 1e-2 if balance == "loss" else 1e-3
        check_rate("balance_rate", balance_rate)
        check_rate("sequence_loss_rate", sequence_loss_rate)
        check_rate("z_loss_rate", z_loss_rate)
        self.num_experts, self.top_k, self.number = num_experts, top_k, next(_numbers)
        self.balance, self.balance_rate, self.balance_over = balance, balance_rate, balance_over
        self.sequence_loss_rate, self.z_loss_rate = sequence_loss_rate, z_loss_rate
        self.restart(device)
        bias = torch.zeros(num_experts, device=device, dtype=torch.float32) if balance == "bias" else None
        self.register_buffer("bias", bias)
        self._remember_bias()

    def loss_rates(self) -> dict[str, float]:
        """Of the losses that are switched on."""
        rates = {"balance": self.balance_rate} if self.balance == "loss" else {}
        if self.sequence_loss_rate:
            rates["sequence"] = self.sequence_loss_rate
        if self.z_loss_rate:
            rates["z"] = self.z_loss_rate
        return rates

    def carry_losses(
        self, weights: Tensor, index: Tensor, logits: Tensor, scores: Tensor, mask: Tensor | None, length: int
    ) -> Tensor:
        """Notes the losses, and returns the routing weights tied to them. A token's `scores` sum to 1."""
        rates, losses = self.loss_rates(), []
        if "balance" in rates:
            losses.append(router_losses.balance_loss(scores, mask, *self._batch(index, scores, mask)))
        if "sequence" in rates:
            losses.append(router_losses.sequence_loss(scores, mask, self.top_k, length))
        if "z" in rates:
            losses.append(router_losses.z_loss(logits, mask))
        first, *others = (rate * loss for rate, loss in zip(rates.values(), losses, strict=True))
        total = sum(others, first)
        with torch.no_grad():
            self.latest_losses[: len(losses) + 1] = torch.stack([total, *losses])
        if not total.requires_grad or not any(rates.values()):
            return weights
        return CarryLoss.apply(weights, total, self.loss_factor, self.set_factor is not None)

    def _batch(self, index: Tensor, scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The load that the balance loss evens out, and the number of tokens that its mean score divides by."""
        load = router_losses.count_slots(index.flatten(), self.num_experts)
        tokens = router_losses.count_tokens(scores, mask)
        if self.balance_over == "step":
            load = load + self.load
        if self.pool is None:
            return load, tokens.clamp(min=1)
        totals = self.pool.sum(torch.cat([load, tokens[None]]))
        # Gradients are averaged over the ranks, so each rank divides by the mean of their tokens.
        return totals[:-1], totals[-1].clamp(min=1) / self.pool.size

    def count_on_backward(self, x: Tensor, index: Tensor) -> Tensor:
        return CountLoad.apply(x, index, self.load)

    @torch.no_grad()
    def update_balance(self) -> Tensor:
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        keeps_state = self.bias is not None or self.balance_over == "step"
        if keeps_state and ranks > 1 and not (self.pool and self.pool.chosen):
            raise RuntimeError(
                f"this job has {ranks} ranks, and update_balance does not know which of them hold copies of this "
                "layer, which must balance together. Call moe_mx.parallel.pool_balance(model) first, and again after "
                "unpickling. Give it their group if that is not all ranks, or alone=True if there are no copies."
            )
        load = self.load.clone() if self.pool is None else self.pool.sum(self.load)
        self.load.zero_()
        self._restore_bias()
        if self.bias is not None:
            self.bias.add_(self.balance_rate * (load.sum() - load * self.num_experts).sign())
        return load

    def restart(self, device: torch.device | str | None) -> None:
        """Makes the transient buffers anew."""
        load = torch.zeros(self.num_experts, device=device, dtype=torch.int64)
        losses = factor = None
        if self.loss_rates():
            losses = load.new_zeros(4, dtype=torch.float32)
            factor = load.new_full((), self.set_factor or 0, dtype=torch.float32).view(torch.int32).clone()
        for name, buffer in zip(TRANSIENT, (load, losses, factor), strict=True):
            self.register_buffer(name, buffer, persistent=False)

    # The bias moves in steps too small for 16 bits. FSDP1 casts buffers by replacing their `data`, which no method of
    # a module sees, so a second reference keeps the float32 values alive.
    def _remember_bias(self) -> None:
        if self.bias is not None and self.bias.dtype == torch.float32:
            self._uncast_bias = self.bias.detach()

    def float32_bias(self) -> Tensor | None:
        bias = self.bias
        if bias is None or bias.dtype == torch.float32:
            return bias
        if self._uncast_bias.is_meta:
            return bias.float()
        uncast = self._uncast_bias.to(bias.device)
        return torch.where(uncast.to(bias.dtype) == bias, uncast, bias)

    def _restore_bias(self) -> None:
        if self.bias is not None:
            self.bias = self.float32_bias()

    def convert(self, fn: Callable[[Tensor], Tensor], apply: Callable[[Callable[[Tensor], Tensor]], object]) -> None:
        def uncast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            kept = self.keeps_float32 or any(tensor is buffer for buffer in self.buffers(recurse=False))
            return tensor.to(result.device) if kept and result.dtype != tensor.dtype else result

        was_meta = self.load.is_meta
        apply(uncast)
        self._remember_bias()
        if was_meta:
            self.restart(self.load.device)

    def __setattr__(self, name: str, value: Any) -> None:
        # A loader that builds models on the meta device, as transformers does, assigns uninitialized memory.
        materialized = name in TRANSIENT and isinstance(value, Tensor) and getattr(self, name).is_meta
        super().__setattr__(name, value)
        if materialized:
            value.zero_()
            if name == "loss_factor":
                value.view(torch.float32).fill_(self.set_factor or 0)
        elif name == "bias":
            self._remember_bias()

    def before_state(self, assigned: list[Tensor]) -> None:
        self._restore_bias()
        if self.load.is_meta and assigned:
            self.restart(assigned[0].device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"number": next(_numbers)})
        if not hasattr(self, "loss_factor"):
            load = self.load
            self.restart(load.device)
            self.load.copy_(load)
        self._remember_bias()


def balancers(model: nn.Module) -> list[Balancer]:
    return [module for module in model.modules() if isinstance(module, Balancer)]


def _with_losses(model: nn.Module) -> list[Balancer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if not (found := balancers(model)):
        raise ValueError(f"model is a {type(model).__name__} without a moe_mx.MoE, so it has no router losses")
    return [each for each in found if each.loss_rates()]


def set_router_loss_factor(model: nn.Module, factor: float) -> None:
    """Makes backward add the gradients of the auxiliary losses of each `MoE` in `model`, times `factor`.

    It is for a model that has no loss to give to `add_router_losses`, such as a pipeline stage. The factor holds until
    either function gives another.
    """
    check_rate("factor", factor)
    for each in _with_losses(model):
        each.set_factor = factor
        each.loss_factor.data.view(torch.float32).fill_(factor)


def _skipped(found: list[Balancer]) -> list[bool]:
    counts = [times_changed(each.latest_losses) for each in found]
    if counts != [each.noted[0] for each in found]:
        for each, count in zip(found, counts, strict=True):
            each.noted = count, count == each.noted[0]
    return [each.noted[1] for each in found]


def add_router_losses(loss: Tensor, model: nn.Module) -> Tensor:
    """`loss` plus the auxiliary losses of each `MoE` in `model`, from its latest forward pass in training mode.

    Their gradients then follow whatever is done to the result, such as a division by the number of micro-batches or
    a `GradScaler`'s scaling. Each forward pass that backward runs through gets them once, with the weight of the first
    result after it. Backward raises if they were not added, or if results with no pass between them differ in weight.
    """
    checks.check_tensor("loss", loss, None, (*checks.FLOATS, torch.float64))
    if loss.numel() != 1:
        raise ValueError(f"loss has shape {list(loss.shape)}, but must be one number: take its mean or its sum first")
    found = [each for each in _with_losses(model) if each.training]
    if not found:
        return loss
    total = torch.stack([each.latest_losses[0].to(loss.device) for each in found]).sum(dtype=torch.float32)
    if not torch.is_grad_enabled():
        return loss + total
    compiling = torch.compiler.is_compiling()
    layers = [(-each.number, False) for each in found] if compiling else [(None, each) for each in _skipped(found)]
    return ShareFactor.apply(loss + total, layers, *(each.loss_factor for each in found))
