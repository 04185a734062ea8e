"""The activations that the fused expert MLP computes."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.checks import check_choice
from moe_mx.kernels.operands import RowWeights

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """`function(gate) * (up + offset)`, or `function(h)` if it is not gated. Calling it computes that in plain torch.

    interleaved: gate and up alternate along a row, gate first. Otherwise gate is the first half.
    alpha: "silu" is `x * sigmoid(alpha * x)`.
    limit: first clamps gate from above, and up on both sides.
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_choice("function", self.function, tuple(FUNCTIONS))
        check_choice("gated", self.gated, (True, False))
        check_choice("interleaved", self.interleaved, (True, False))
        for name, value in (("alpha", self.alpha), ("offset", self.offset)):
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"{name} is {value!r}, but must be a finite number")
        if self.limit is not None and not (isinstance(self.limit, int | float) and self.limit > 0):
            raise ValueError(f"limit is {self.limit!r}, but must be a number above 0, or None")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha is {self.alpha}, but must be 1 unless function is 'silu'")
        if not self.gated and (self.interleaved or self.limit is not None or self.offset):
            raise ValueError("gated is False, but interleaved, limit and offset need a gate")
        # Made here, as torch.compile cannot format a float that it has made symbolic.
        object.__setattr__(self, "_encoded", json.dumps(astuple(self)))

    @property
    def parts(self) -> int:
        """The values of h that make one of the result."""
        return 2 if self.gated else 1

    @property
    def plain(self) -> bool:
        return self.alpha == 1 and self.limit is None and not self.offset

    @property
    def gating(self) -> str:
        return "interleaved" if self.interleaved else "halves" if self.gated else "none"

    @property
    def shape(self) -> tuple[float, float, float]:
        """alpha, limit and offset, as kernels take them."""
        return float(self.alpha), math.inf if self.limit is None else float(self.limit), float(self.offset)

    def split(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Gate and up, unclamped."""
        gate, up = (h[..., ::2], h[..., 1::2]) if self.interleaved else h.chunk(2, -1)
        return gate, up

    def of_gate(self, gate: Tensor) -> Tensor:
        gate = gate if self.limit is None else gate.clamp(max=self.limit)
        return FUNCTIONS[self.function](gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)

    def of_up(self, up: Tensor) -> Tensor:
        up = up if self.limit is None else up.clamp(-self.limit, self.limit)
        return up + self.offset if self.offset else up

    def __call__(self, h: Tensor) -> Tensor:
        if not self.gated:
            return self.of_gate(h)
        gate, up = self.split(h)
        return self.of_gate(gate) * self.of_up(up)

    def weighted(self, h: Tensor, weights: RowWeights) -> Tensor:
        """What the fused layer computes: each row's weight times the activation, in float32, rounded to h's dtype."""
        return (self(h.float()) * weights.by_row(h)).to(h.dtype)

    def gradient(self, grad: Tensor, h: Tensor, weights: RowWeights) -> Tensor:
        """That of h, given that of `weighted`."""
        weighted = grad.float() * weights.by_row(h)
        if not self.gated:
            return (weighted * self._slope(h.float())).to(h.dtype)
        (gate, up), (_, limit, _), dh = self.split(h.float()), self.shape, torch.empty_like(h)
        dgate, dup = self.split(dh)
        dgate.copy_(weighted * self.of_up(up) * self._slope(gate).masked_fill(gate > limit, 0))
        dup.copy_(weighted * self.of_gate(gate).masked_fill(up.abs() > limit, 0))
        return dh

    def _slope(self, x: Tensor) -> Tensor:
        """The derivative of the function, which is NaN where x is."""
        if self.function == "silu":
            sigmoid = torch.sigmoid(self.alpha * x)
            return sigmoid + self.alpha * x * sigmoid * (1 - sigmoid)
        if self.function == "gelu":
            return (1 + torch.erf(x * math.sqrt(0.5))) / 2 + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        if self.function == "gelu_tanh":
            factor = math.sqrt(8 / math.pi)
            sigmoid = torch.sigmoid(factor * x * (1 + 0.044715 * x * x))
            return sigmoid + x * sigmoid * (1 - sigmoid) * factor * (1 + 3 * 0.044715 * x * x)
        return torch.where(x > 0, 1, x.relu()) if self.function == "relu" else 2 * x.relu()

    def encode(self) -> str:
        """As a string, which a torch operator can take."""
        return self._encoded  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return next((name for name, known in NAMED.items() if known == self), repr(self))


@functools.cache
def decode(encoded: str) -> Activation:
    return Activation(*json.loads(encoded))


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "reglu": Activation("relu"),
    "gpt_oss": Activation("silu", interleaved=True, alpha=1.702, limit=7.0, offset=1.0),
    "deepseek_v4": Activation("silu", limit=10.0),
    "relu2": Activation("relu2", gated=False),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "silu": Activation("silu", gated=False),
}
SWIGLU = NAMED["swiglu"]
