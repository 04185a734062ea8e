"""Other FP8 libraries, timed beside the op where they are installed. Their groups are aligned to 128 rows."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_mx.cli.bench.timing import Clock, Step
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


PEERS: dict[str, tuple[str, Callable[..., Step]]] = {
    "torchao FP8 rowwise": ("torchao", _torchao),
    "DeepGEMM, forward GEMM alone": ("deep_gemm", _deep_gemm),
}


def time_peers(clock: Clock, x: Tensor, w: Tensor, dy: Tensor, offs: Tensor) -> dict[str, Any]:
    """Each installed peer's milliseconds, or why it did not run."""
    results: dict[str, Any] = {}
    for name, (package, prepare) in PEERS.items():
        if clock.device.type == "cuda" and importlib.util.find_spec(package):
            try:
                results[name] = clock.ms(prepare(x, w, dy, offs))
            except Exception as error:  # another library's failure must not cost the user our own figures
                results[name] = f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return results
