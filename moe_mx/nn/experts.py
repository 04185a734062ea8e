"""The expert layer."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, config_to_hold
from moe_mx.formats.weight import Weight
from moe_mx.functional.mlp import MLP, expert_mlp
from moe_mx.kernels.activations import NAMED, Activation
from moe_mx.nn.dcp import guard_dcp
from moe_mx.nn.stored import config_for, weight_of

# What integrations must do before another library wraps the parameters of an `Experts`.
before_wrapping: list[Callable[[], object]] = []


def init_projection(weight: Tensor) -> None:
    """The distribution of `nn.Linear`, for weight [..., out, in]."""
    bound = 1 / math.sqrt(weight.shape[-1])
    nn.init.uniform_(weight, -bound, bound)


def _is_gated(
    activation: Callable[[Tensor], Tensor], width: int, device: torch.device, dtype: torch.dtype | None
) -> bool:
    """Whether it makes `width` values from twice as many, or from as many."""
    if isinstance(activation, Activation):
        return activation.gated
    outcomes = []
    for parts in (2, 1):
        try:
            with torch.no_grad():
                outcome = list(activation(torch.zeros(2, parts * width, device=device, dtype=dtype)).shape)
        except (RuntimeError, AttributeError) as error:
            outcomes.append(f"fails on [2, {parts * width}] ({error})")
        else:
            if outcome == [2, width]:
                return parts == 2
            outcomes.append(f"maps [2, {parts * width}] to {outcome}")
    raise ValueError(f"activation {' and '.join(outcomes)}, but must map one of them to [2, {width}]")


class Experts(nn.Module):
    """Experts whose GEMMs run in MXFP8.

    Parameters: `gate_up_proj` [E, 2 I, H], or `up_proj` [E, I, H] if the activation has no gate, and `down_proj`
    [E, H, I]. With `bias`, each has a bias [E, out], named like it with `_bias` added.
    activation: a name or an `Activation`, which run fused, or any function from [rows, 2 I] or [rows, I] to [rows, I].
    With `use_main_grad`, backward adds each matrix's gradient to its float32 `main_grad` attribute, not to `grad`.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    # Released pickles lack these.
    has_bias = False
    up_name = "gate_up_proj"

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Callable[[Tensor], Tensor] = "swiglu",
        bias: bool = False,
        config: Config | None = None,
        use_main_grad: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("num_experts", num_experts, 1, checks.MAX_EXPERTS)
        checks.check_size("hidden_size", hidden_size, 1, checks.MAX_WIDTH)
        checks.check_size("intermediate_size", intermediate_size, 1, checks.MAX_WIDTH // 2)
        checks.check_dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        checks.check_choice("bias", bias, (True, False))
        if isinstance(activation, str):
            checks.check_choice("activation", activation, tuple(NAMED))
            activation = NAMED[activation]
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(f"activation is {activation!r}, but must be a name, a moe_mx.Activation or a function")
        if isinstance(activation, Activation):
            activation = copy.copy(activation)  # for the reason that `config_to_hold` gives
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.config, self.use_main_grad, self.has_bias = config_to_hold(config), use_main_grad, bool(bias)
        self.activation = activation.to(device, dtype) if isinstance(activation, nn.Module) else activation
        gated = _is_gated(self.activation, intermediate_size, torch.empty(0, device=device).device, dtype)
        self.up_name = "gate_up_proj" if gated else "up_proj"
        shapes = {
            self.up_name: ((1 + gated) * intermediate_size, hidden_size),
            "down_proj": (hidden_size, intermediate_size),
        }
        if bias:
            shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}  # type: ignore[misc]
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype)))
        self.reset_parameters()
        guard_dcp()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "activation"):
            self.activation = Activation()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """PEFT asks for these before it wraps one."""
        for prepare in () if torch.compiler.is_compiling() else before_wrapping:
            prepare()
        return super().named_parameters(*args, **kwargs)

    def reset_parameters(self) -> None:
        for name in (self.up_name, "down_proj"):
            init_projection(getattr(self, name))
            if self.has_bias:
                nn.init.zeros_(getattr(self, f"{name}_bias"))

    def _weight(self, name: str) -> Weight:
        weight = weight_of(self, name, self.has_bias, transposed=False)
        master = weight.master
        if not (self.use_main_grad and master is not None and master.requires_grad and torch.is_grad_enabled()):
            return weight
        if getattr(master, "main_grad", None) is None:
            raise ValueError(f"use_main_grad is set, but {name} has no main_grad: give it a float32 tensor of zeros")
        return weight._replace(main_grad=master.main_grad)  # type: ignore[attr-defined]

    def mlp(self) -> MLP:
        return MLP(
            self._weight(self.up_name), self._weight("down_proj"), self.activation, config_for(self, self.config)
        )

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden: [tokens, H]; top_k_index and top_k_weights: [tokens, k]. Returns [tokens, H].

        The id `num_experts` marks an unused slot, which adds nothing and whose weight gets a zero gradient.
        """
        return expert_mlp(hidden, top_k_index, top_k_weights, self.mlp())

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}"
        activation = self.activation if isinstance(self.activation, Activation) else "unfused"
        return f"{sizes}, activation={activation}, bias={self.has_bias}, config={self.config}"
