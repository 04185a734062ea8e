"""The expert layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, config_or_default, encode
from moe_mx.functional.fused import FusedExperts
from moe_mx.functional.grouped import grouped_mm
from moe_mx.functional.routing import Combine, Gather, route


class ExpertWeights(NamedTuple):
    """One projection of every expert."""

    weight: Tensor  # [E, out, in], any strides
    bias: Tensor | None = None  # [E, out]
    main_grad: Tensor | None = None  # float32 [E, out, in]: receives the weight gradient


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def check_expert_inputs(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, weight: Tensor) -> None:
    """weight: the first projection's, [E, out, H]."""
    checks.check_tensor("hidden", hidden, {"tokens": None, "hidden_size": weight.shape[2]}, device=weight.device)
    tokens = hidden.shape[0]
    checks.check_tensor(
        "top_k_index", top_k_index, {"tokens": tokens, "k": None}, (torch.int64, torch.int32), hidden.device
    )
    k = top_k_index.shape[1]
    checks.check_tensor("top_k_weights", top_k_weights, {"tokens": tokens, "k": k}, device=hidden.device)
    checks.check_size("k of top_k_index", k, 1, checks.MAX_EXPERTS)
    checks.check_size("the number of slots in top_k_index", tokens * k, 0, checks.MAX_ROWS)


def _transposed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.mT


def runs_fused(up: ExpertWeights, down: ExpertWeights, config: Config, activation: Callable[[Tensor], Tensor]) -> bool:
    """SwiGLU without biases runs fused. Anything else, and wgrad="high", runs as two `grouped_mm`."""
    return activation is swiglu and up.bias is None and down.bias is None and config.wgrad == "mxfp8"


def run_experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    config: Config,
    activation: Callable[[Tensor], Tensor] = swiglu,
) -> Tensor:
    """`Experts.forward` on any weights. `activation` maps the first projection's rows to the second's."""
    check_expert_inputs(hidden, top_k_index, top_k_weights, up.weight)
    dtype = checks.compute_dtype(hidden, "hidden", {"gate_up_proj": up.weight, "down_proj": down.weight})
    experts, width, hidden_size = up.weight.shape
    fused = runs_fused(up, down, config, activation)
    shape = {"experts": experts, "hidden_size": hidden_size, "intermediate_size": width // 2 if fused else None}
    checks.check_tensor("down_proj", down.weight, shape, device=hidden.device)
    for projection in (up, down):
        if projection.main_grad is not None:
            shape = dict(zip(("experts", "out", "in"), projection.weight.shape, strict=True))
            checks.check_main_grad(projection.main_grad, shape, hidden.device)

    routing = route(top_k_index, experts, config.backend)
    weights = top_k_weights.flatten().float()
    if fused:
        main_grads = _transposed(up.main_grad), _transposed(down.main_grad)
        return FusedExperts.apply(
            hidden, weights, up.weight.mT, down.weight.mT, *main_grads, routing, dtype, encode(config)
        )

    def project(x: Tensor, p: ExpertWeights) -> Tensor:
        main_grad = _transposed(p.main_grad)
        return grouped_mm(x, p.weight.mT, offs=routing.offs, bias=p.bias, config=config, main_grad=main_grad)

    x = Gather.apply(hidden, routing.tokens, routing.rows, config.backend)
    y = project(activation(project(x, up)).to(dtype), down)
    # The mask gives an unused slot's weight a zero gradient, whatever its token's gradient holds.
    weights = weights.masked_fill(routing.rows.flatten() < 0, 0).index_select(0, routing.slots)
    return Combine.apply((y * weights[:, None]).to(dtype), routing.tokens, routing.rows, config.backend)


def init_projection(weight: Tensor) -> None:
    """The distribution of `nn.Linear`, for weight [..., out, in]."""
    bound = 1 / math.sqrt(weight.shape[-1])
    nn.init.uniform_(weight, -bound, bound)


class Experts(nn.Module):
    """SwiGLU experts whose GEMMs run in MXFP8.

    Parameters: `gate_up_proj` [E, 2 I, H], gate first, and `down_proj` [E, H, I].
    With `use_main_grad`, backward adds each parameter's gradient to its float32 `main_grad` attribute, not to `grad`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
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
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.config = config_or_default(config)
        self.use_main_grad = use_main_grad
        self.gate_up_proj = nn.Parameter(
            torch.empty(num_experts, 2 * intermediate_size, hidden_size, device=device, dtype=dtype)
        )
        self.down_proj = nn.Parameter(
            torch.empty(num_experts, hidden_size, intermediate_size, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_projection(self.gate_up_proj)
        init_projection(self.down_proj)

    def _projection(self, name: str) -> ExpertWeights:
        weight = getattr(self, name)
        if not (self.use_main_grad and weight.requires_grad and torch.is_grad_enabled()):
            return ExpertWeights(weight)
        if getattr(weight, "main_grad", None) is None:
            raise ValueError(f"use_main_grad is set, but {name} has no main_grad: give it a float32 tensor of zeros")
        return ExpertWeights(weight, main_grad=weight.main_grad)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden: [tokens, H]; top_k_index and top_k_weights: [tokens, k]. Returns [tokens, H].

        The id `num_experts` marks an unused slot, which adds nothing and whose weight gets a zero gradient.
        """
        up, down = self._projection("gate_up_proj"), self._projection("down_proj")
        return run_experts(hidden, top_k_index, top_k_weights, up, down, self.config)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, config={self.config}"
