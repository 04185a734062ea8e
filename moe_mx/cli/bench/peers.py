"""Other libraries, timed beside ours where they are installed. Those of the op get groups aligned to 128 rows."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from moe_mx.cli.bench.timing import Step
from moe_mx.formats.tensor import quantize


def _torchao(x: Tensor, w: Tensor, dy: Tensor, offs: Tensor) -> Step:
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as fp8_grouped_mm

    return lambda: torch.autograd.grad(fp8_grouped_mm(x, w, offs, pad_token_groups_for_grouped_mm=False), (x, w), dy)


def _deep_gemm(x: Tensor, w: Tensor, dy: Tensor, offs: Tensor) -> Step:
    import deep_gemm

    a, b = quantize(x, region="row"), quantize(w.mT, region="tile")
    a_scales, b_scales = a.scales[:, ::4].float(), b.scales[:, ::128, ::4].float()
    row_groups = torch.searchsorted(offs, torch.arange(len(x), device=x.device), right=True, out_int32=True)
    out = torch.empty_like(dy)
    return lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a.data, a_scales), (b.data, b_scales), out, row_groups)


def _sonic_moe(x: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Callable[[], Tensor]:
    """The forward of its top-k layer, less the router. Its entry point for a given routing allows any number of
    experts per token, and does more work for that."""
    from sonicmoe import functional as sonic

    (tokens, k), experts, swiglu = index.shape, len(gate_up), sonic.ActivationType.SWIGLU
    ids = index.int()

    def forward() -> Tensor:
        sizes = experts, experts + 1, tokens * k, tokens * k, tokens * k
        counts, starts, *orders = (ids.new_empty(size) for size in sizes)
        sonic.TC_topk_router_metadata_triton(ids, experts, counts, starts, *orders)
        routing = k, *orders, None, False, swiglu
        w1, w2 = gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
        a, h = sonic._UpProjection.apply(x, w1, None, starts, tokens * k, *routing, False, True)
        return sonic._DownProjection.apply(a, h, w2, None, weights.float(), starts, tokens, *routing)

    return forward


Peers = dict[str, Callable[..., Any]]

# Each peer's name, its package, and the function that prepares its run.
OF_OP = {"torchao FP8 rowwise": ("torchao", _torchao), "DeepGEMM, forward GEMM alone": ("deep_gemm", _deep_gemm)}
OF_LAYER = {"SonicMoE, bf16": ("sonicmoe", _sonic_moe)}


def installed(peers: Mapping[str, tuple[str, Callable[..., Any]]], device: torch.device) -> Peers:
    if device.type != "cuda":
        return {}
    return {name: prepare for name, (package, prepare) in peers.items() if importlib.util.find_spec(package)}


def attempt(peers: Peers, measure: Callable[[Callable[..., Any]], Any]) -> dict[str, Any]:
    """Each peer's figures, or why it did not run."""
    results: dict[str, Any] = {}
    for name, prepare in peers.items():
        try:
            results[name] = measure(prepare)
        except Exception as error:  # another library's failure must not cost the user our own figures
            results[name] = f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return results
