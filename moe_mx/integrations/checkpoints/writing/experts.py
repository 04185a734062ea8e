"""One projection of a layer's experts, read a few experts at a time, be they floats or codes, whole or sharded."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_mx.config import Config
from moe_mx.formats.codes import VALUES_AT_ONCE, Codes
from moe_mx.formats.weight import LowRank
from moe_mx.integrations.checkpoints.writing.gathering import whole
from moe_mx.integrations.checkpoints.writing.unwrapping import Layer, whole_copy
from moe_mx.integrations.converter import config_of, is_transposed, runs_in_mxfp8
from moe_mx.integrations.peft.factors import active_adapters, factors
from moe_mx.nn.frozen import Frozen, frozen_of, projections
from moe_mx.parallel.checkpoint.pieces import held, plain_tensors
from moe_mx.torch_internals import own_state

RUNS = 64  # in a projection, so that the float32 copies of one run together are smaller than the layer's codes


def holds_experts(layer: Layer) -> bool:
    module = layer.module
    known = runs_in_mxfp8(module) or "has_gate" in vars(module) or type(module).__name__ == "Llama4TextExperts"
    return known and len(projections(module)) == 2


@dataclass
class Projection:
    layer: Layer
    name: str
    weight: Tensor  # floats in the module's layout, or codes
    scales: Tensor | None

    @property
    def key(self) -> str:
        return self.layer.key(self.name)

    @property
    def frozen(self) -> Frozen | None:
        return frozen_of(self.layer.module)

    @property
    def config(self) -> Config:
        return config_of(self.layer.module)

    @property
    def transposed(self) -> bool:
        """Whether the plain model keeps it as [E, in, out]."""
        return is_transposed(self.layer.module) or type(self.layer.module).__name__ == "Llama4TextExperts"

    @property
    def shape(self) -> tuple[int, ...]:
        """[E, out, in], without the padding that its codes may have."""
        if self.frozen:
            return self.frozen.shapes[self.name]
        experts, *sides = held(self.name, self.weight).shape
        return experts, *(sides[::-1] if self.transposed else sides)

    @property
    def sharded(self) -> bool:
        return isinstance(self.weight, DTensor)

    @property
    def has_bias(self) -> bool:
        return getattr(self.layer.module, "has_bias", False)

    @property
    def has_float_scales(self) -> bool:
        return self.scales is not None and self.scales.dtype != torch.uint8

    @property
    def adapted(self) -> bool:
        return any(wrapper.parameter_name == self.name for wrapper in self.layer.wrappers)

    def runs(self) -> Iterator[slice]:
        experts, rows, depth = self.shape
        step = max(1, min(experts // RUNS, VALUES_AT_ONCE // (rows * depth)))
        return (slice(first, min(first + step, experts)) for first in range(0, experts, step))

    def read(self, experts: slice) -> Tensor | Codes:
        """[experts, out, in]."""
        weight = whole(self.name, self.weight, experts)
        if self.frozen is None or self.scales is None:
            return weight.mT if self.transposed else weight
        scales = whole("scales", self.scales, experts)
        return Codes(weight, scales.view(torch.float32) if self.has_float_scales else scales, self.frozen.format)

    def update(self) -> LowRank | None:
        """That of the active adapters, in float32 and in the shape that `read` gives."""
        for wrapper in (wrapper for wrapper in self.layer.wrappers if wrapper.parameter_name == self.name):
            if adapters := active_adapters(wrapper):
                a, b = factors(whole_copy(wrapper, wrapper.base_layer), adapters, self.transposed, torch.float32)
                if not (a.isfinite().all() & b.isfinite().all()):
                    raise ValueError(f"the adapter of {self.key} holds NaN or Inf, so it cannot be merged")
                return self.frozen.pad_factors(self.name, LowRank(a, b)) if self.frozen else LowRank(a, b)
        return None


def projections_of(layer: Layer) -> list[Projection]:
    state = plain_tensors(own_state(layer.module))
    return [Projection(layer, name, state[name], state.get(f"{name}_scales")) for name in projections(layer.module)]


def other_tensors(layer: Layer) -> dict[str, Tensor]:
    """The experts' biases, with their adapters merged."""
    own = {
        name: whole(name, x)
        for name, x in own_state(layer.module).items()
        if name.removesuffix("_scales") not in projections(layer.module)
    }
    for wrapper in (wrapper for wrapper in layer.pending() if wrapper.parameter_name in own):
        for adapter in active_adapters(wrapper):
            delta = whole_copy(wrapper, wrapper.base_layer).get_delta_weight(adapter)
            own[wrapper.parameter_name] = own[wrapper.parameter_name] + delta
    return {layer.key(name): x for name, x in own.items()}
