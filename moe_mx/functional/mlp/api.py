"""Checks a call and picks its route: fused for an `Activation`, and generic for any other callable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx import checks
from moe_mx.config import DEFAULT, Config, Unquantized, encode
from moe_mx.formats.gathered import with_codes
from moe_mx.formats.weight import Weight
from moe_mx.functional.low_rank import AddLowRank
from moe_mx.functional.mlp.autograd import ExpertMLP, Job
from moe_mx.functional.mlp.exchange import LOCAL, Exchange
from moe_mx.functional.mlp.operators import Spec
from moe_mx.functional.projection import project
from moe_mx.functional.routing import Combine, Gather, route
from moe_mx.kernels.activations import SWIGLU, Activation
from moe_mx.kernels.operands import Tokens


class MLP(NamedTuple):
    """Every expert's `down(activation(up(x)))`."""

    up: Weight
    down: Weight
    activation: Callable[[Tensor], Tensor] = SWIGLU
    config: Config = DEFAULT


def why_unfused(mlp: MLP) -> str | None:
    """Why it takes the generic route, two grouped GEMMs around plain torch, or None if it runs fused."""
    if not isinstance(mlp.activation, Activation):
        return "its activation is not a moe_mx.Activation"
    return 'wgrad="high" keeps the unquantized inputs of both GEMMs' if mlp.config.wgrad == "high" else None


def _check_weight(name: str, w: Weight, shape: dict[str, int | None], device: torch.device) -> None:
    if w.codes is None:
        checks.check_tensor(name, w.master, shape, device=device)
    else:
        checks.check_tensor(name, w.codes, None, (torch.uint8,), device)
        checks.check_shape(name, w.shape, shape)
    if w.bias is not None:
        checks.check_tensor(f"the bias of {name}", w.bias, {"experts": w.shape[0], "out": w.shape[1]}, device=device)
    if w.low_rank:
        (experts, out, width), (a, b) = w.shape, w.low_rank
        checks.check_tensor(f"lora_A of {name}", a, {"experts": experts, "rank": None, "in": width}, device=device)
        checks.check_tensor(
            f"lora_B of {name}", b, {"experts": experts, "out": out, "rank": a.shape[1]}, (a.dtype,), device
        )
    if w.main_grad is not None:
        checks.check_main_grad(w.main_grad, dict(zip(("experts", "out", "in"), w.shape, strict=True)), device)


def check_mlp(hidden: Tensor, mlp: MLP) -> torch.dtype:
    """Returns the dtype that it computes in."""
    up, down, activation, _ = mlp
    device = up.data.device
    _check_weight("gate_up_proj", up, {"experts": None, "out": None, "hidden_size": None}, device)
    experts, width, hidden_size = up.shape
    checks.check_tensor("hidden", hidden, {"tokens": None, "hidden_size": hidden_size}, device=device)
    intermediate = None
    if isinstance(activation, Activation):
        if width % activation.parts:
            raise ValueError(f"gate_up_proj has {width} rows an expert, but must have as many for gate as for up")
        intermediate = width // activation.parts
    shape = {"experts": experts, "hidden_size": hidden_size, "intermediate_size": intermediate}
    _check_weight("down_proj", down, shape, device)
    return checks.compute_dtype(hidden, "hidden", {"gate_up_proj": up.master, "down_proj": down.master})


def check_routing(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
    tokens = hidden.shape[0]
    checks.check_tensor("top_k_index", top_k_index, {"tokens": tokens, "k": None}, checks.IDS, hidden.device)
    k = top_k_index.shape[1]
    checks.check_tensor("top_k_weights", top_k_weights, {"tokens": tokens, "k": k}, device=hidden.device)
    checks.check_size("k of top_k_index", k, 1, checks.MAX_EXPERTS)
    checks.check_size("the number of slots in top_k_index", tokens * k, 0, checks.MAX_ROWS)


def _gathered(mlp: MLP) -> MLP:
    return MLP(with_codes(mlp.up), with_codes(mlp.down), mlp.activation, mlp.config)


def fused(x: Tensor, weights: Any, mlp: MLP, dtype: torch.dtype, exchange: Exchange, parcels: list[Any]) -> Tensor:
    """The fused route, for arguments that have been checked."""
    up, down, activation, config = mlp
    assert isinstance(activation, Activation)
    spec = Spec(up.format, down.format, activation.encode(), dtype, encode(config))
    job = Job(exchange, parcels, spec, (up.main_grad, down.main_grad), torch.is_grad_enabled())
    return ExpertMLP.apply(job, x, weights, *up.slots(), *down.slots())


def _unquantized(x: Tensor, w: Weight, offs: Tensor) -> Tensor:
    """It waits for the device, to learn the groups' sizes."""
    *groups, unused = x.tensor_split(offs.tolist())
    biases = [None] * len(groups) if w.bias is None else w.bias.to(x.dtype)
    return F.pad(torch.cat(list(map(F.linear, groups, w.values().to(x.dtype), biases))), (0, 0, 0, len(unused)))


def _project(x: Tensor, w: Weight, offs: Tensor, dtype: torch.dtype, config: Config) -> Tensor:
    if w.low_rank:
        base = _project(x, w._replace(low_rank=None), offs, torch.float32, config)
        return AddLowRank.apply(base, x, *w.low_rank, offs, config.backend).to(dtype)
    if isinstance(config, Unquantized):
        return _unquantized(x, w, offs).to(dtype)
    return project(Tokens(x), w, offs, dtype, config)


def _generic(rows: Tensor, offs: Tensor, weights: Tensor | None, mlp: MLP, dtype: torch.dtype) -> Tensor:
    rows = rows.to(dtype) if mlp.config.wgrad == "high" else rows
    a = mlp.activation(_project(rows, mlp.up, offs, dtype, mlp.config))
    checks.check_tensor("the activation's result", a, {"rows": rows.shape[0], "intermediate_size": mlp.down.shape[2]})
    y = _project(a.to(dtype), mlp.down, offs, dtype, mlp.config)
    return y if weights is None else (y * weights[:, None]).to(dtype)


def expert_mlp(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, mlp: MLP) -> Tensor:
    """`Experts.forward` on any weights."""
    mlp = _gathered(mlp)
    dtype, backend = check_mlp(hidden, mlp), mlp.config.backend
    check_routing(hidden, top_k_index, top_k_weights)
    if why_unfused(mlp) is None:
        return fused(hidden, top_k_weights, mlp, dtype, LOCAL, [(top_k_index, None)])
    routing = route(top_k_index, mlp.up.shape[0], backend)
    # The mask gives an unused slot's weight a zero gradient, whatever its token's gradient holds.
    weights = top_k_weights.float().masked_fill(routing.rows < 0, 0).flatten().index_select(0, routing.slots)
    y = _generic(Gather.apply(hidden, routing.tokens, routing.rows, backend), routing.offs, weights, mlp, dtype)
    return Combine.apply(y, routing.tokens, routing.rows, backend)


def sorted_expert_mlp(rows: Tensor, offs: Tensor, row_weights: Tensor | None, mlp: MLP) -> Tensor:
    """For rows [M, H] that are sorted by expert, with `offs` as in `grouped_mm`. Rows past `offs[-1]` give zeros.

    row_weights: [M], which multiply the results.
    """
    mlp = _gathered(mlp)
    dtype = check_mlp(rows, mlp)
    checks.check_size("the number of rows", rows.shape[0], 0, checks.MAX_ROWS)
    checks.check_tensor("offs", offs, {"experts": mlp.up.shape[0]}, (torch.int32,), rows.device)
    if row_weights is not None:
        checks.check_tensor("row_weights", row_weights, {"rows": rows.shape[0]}, device=rows.device)
    if why_unfused(mlp) is None:
        return fused(rows, row_weights, mlp, dtype, LOCAL, [(None, offs)])
    if row_weights is not None:
        row_weights = row_weights.float().masked_fill(torch.arange(rows.shape[0], device=rows.device) >= offs[-1], 0)
    return _generic(rows, offs, row_weights, mlp, dtype)
