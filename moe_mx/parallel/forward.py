"""The forward of an experts module whose parameters are sharded: schedule, send, compute, and combine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import DEFAULT, encode
from moe_mx.functional.mlp import MLP, check_mlp, check_routing, expert_mlp, fused, why_unfused
from moe_mx.nn.experts import Experts
from moe_mx.parallel.agreement import check_same
from moe_mx.parallel.exchange.exact import announce_failure, exact_schedule
from moe_mx.parallel.exchange.fixed import fixed_schedule
from moe_mx.parallel.exchange.schedule import Placement, Schedule
from moe_mx.parallel.exchange.unfused import run_unfused
from moe_mx.parallel.exchange.wire import Encoding, Wire
from moe_mx.parallel.local import local_mlp, only_local

Meanwhile = Callable[[], object] | None


def exchange_obstacle(mlp: MLP | None, chunks: int, capacity: float | None) -> str | None:
    """Why these experts cannot take these options."""
    if chunks > 1 and (reason := "they do not run in MXFP8" if mlp is None else why_unfused(mlp)):
        return f"chunks is {chunks}, but must be 1 for experts that are not fused, and {reason}"
    if capacity is not None and mlp is None:
        return f"capacity is {capacity}, but must be None for experts with a forward of their own: call convert first"
    return None


class Checked(NamedTuple):
    """A call's arguments, checked."""

    x: Tensor
    k: int
    weights: Tensor  # float32
    mlp: MLP | None  # this rank's
    encoding: Encoding

    @property
    def backend(self) -> str:
        return DEFAULT.backend if self.mlp is None else self.mlp.config.backend


@dataclass(eq=False)
class ShardedForward:
    """Takes the place of `module.forward`."""

    takes_meanwhile: ClassVar[bool] = True

    module: nn.Module
    placement: Placement
    wire: str
    capacity: float | None
    layer: int  # the same number on every rank
    # The least capacity that would have held every call since `capacity_needed`, of each kind of exchange.
    needed_on_device: Tensor
    needed_on_host: float = 0.0
    called: bool = False

    def __call__(
        self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, meanwhile: Meanwhile = None
    ) -> Tensor:
        """meanwhile: work that needs no expert. It runs while the tokens travel, and so does its backward pass."""
        run = self._exact if self.capacity is None else self._fixed
        y = run(hidden, top_k_index, top_k_weights, meanwhile)
        return y if isinstance(self.module, Experts) else y.to(hidden.dtype)

    # Message sizes depend on the data, so the compiler stops here.
    @torch.compiler.disable
    def _exact(self, hidden: Tensor, index: Tensor, weights: Tensor, meanwhile: Meanwhile) -> Tensor:
        try:
            call = self._check(hidden, index, weights)
        except (TypeError, ValueError) as error:
            announce_failure(error, self.placement, self.needed_on_device.device)
        training = torch.is_grad_enabled()
        wanted = training and call.x.requires_grad, training and call.weights.requires_grad
        schedule, ids, wanted, needed = exact_schedule(index, self.placement, self._facts(call), wanted, call.backend)
        self.needed_on_host = max(self.needed_on_host, needed)
        # A gradient that one rank needs is computed by all.
        x, weights = (
            t.detach().requires_grad_() if want and not t.requires_grad else t
            for t, want in zip((call.x, call.weights), wanted, strict=True)
        )
        return self._exchange(call._replace(x=x, weights=weights), schedule, ids, meanwhile)

    def _fixed(self, hidden: Tensor, index: Tensor, weights: Tensor, meanwhile: Meanwhile) -> Tensor:
        assert self.capacity is not None
        call = self._check(hidden, index, weights)
        if not (
            torch.compiler.is_compiling()
            or self.called
            or (hidden.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            sizes = {
                "the number of tokens": len(hidden),
                "requires_grad": (hidden.requires_grad, weights.requires_grad),
            }
            check_same("a call of experts with a capacity", self._facts(call) | sizes, self.placement.group)
            self.called = True
        schedule, ids, needed = fixed_schedule(index, self.placement, self.capacity, call.backend)
        self.needed_on_device.clamp_(min=needed)
        return self._exchange(call, schedule, ids, meanwhile)

    def _exchange(self, call: Checked, schedule: Schedule, ids: Tensor, meanwhile: Meanwhile) -> Tensor:
        wire = Wire(schedule, call.encoding, call.x.shape[1])
        x, weights, parcels = wire.send(call.x, call.weights, ids)
        if meanwhile is not None:
            meanwhile()
        if call.mlp is None:
            with only_local(self.module, self.placement.local_experts):
                return run_unfused(x, weights, parcels, wire, functools.partial(type(self.module).forward, self.module))
        if why_unfused(call.mlp):
            return run_unfused(x, weights, parcels, wire, functools.partial(expert_mlp, mlp=call.mlp))
        return fused(x, weights, call.mlp, call.encoding.dtype, wire, parcels)

    def _check(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Checked:
        module: Any = self.module
        mlp = local_mlp(module, self.placement)
        if obstacle := exchange_obstacle(mlp, self.placement.chunks, self.capacity):
            raise ValueError(obstacle)
        down = module.down_proj if mlp is None else mlp.down.data
        size = down.shape[2 if mlp is None and getattr(module, "is_transposed", False) else 1]
        checks.check_tensor("hidden", hidden, {"tokens": None, "hidden_size": size}, device=down.device)
        check_routing(hidden, index, weights)
        dtype = checks.compute_dtype(hidden, "hidden", {})
        # Some families keep their residual stream in float32 beside bfloat16 weights.
        if not isinstance(module, Experts) and down.is_floating_point():
            dtype = checks.compute_dtype(down, "down_proj", {})
            hidden = hidden.to(dtype)
        if mlp is not None:
            check_mlp(hidden, mlp)
        quantized = self.wire == "mxfp8" or (self.wire == "auto" and mlp is not None and mlp.config.wgrad == "mxfp8")
        config = encode(DEFAULT if mlp is None else mlp.config) if quantized else None
        return Checked(hidden, index.shape[1], weights.float(), mlp, Encoding(dtype, config))

    def _facts(self, call: Checked) -> dict[str, object]:
        """What all ranks must share."""
        return {
            "the layer": self.layer,
            "k": call.k,
            "the dtype": call.encoding.dtype,
            "config": call.mlp and call.mlp.config,
            "torch.is_grad_enabled()": torch.is_grad_enabled(),
            "the parameters' requires_grad": [p.requires_grad for p in self.module.parameters()],
        }
