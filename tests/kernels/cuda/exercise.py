"""Calls that between them launch every CUDA kernel, on shapes that end inside a tile."""

import torch
import torch.nn.functional as F

import moe_mx
from moe_mx import Config
from moe_mx.formats.weight import LowRank, Weight
from moe_mx.functional.mlp import MLP, expert_mlp
from moe_mx.kernels import ops, problems
from moe_mx.kernels.activations import SWIGLU
from moe_mx.kernels.cuda import converting, quantize
from moe_mx.kernels.operands import Region, RoutedTokens, RowWeights, StoredWeights, Tokens
from moe_mx.kernels.reference import quantize as reference
from moe_mx.kernels.reference.weights import weights_gemm_widened
from moe_mx.torch_internals import tree_map_only
from tests.helpers import layer_problem, problem, run, run_layer

SIZES = [44, 0, 1, 300, 129, 0]


def exercise(device, spoil_offsets=lambda offs: offs, spoil_ids=lambda ids: ids):
    """Returns the floats that come out."""

    def drawn(k, n, dtype=torch.bfloat16, spare_rows=0):
        *factors, offs = problem(SIZES, k, n, device, dtype, spare_rows)
        return *factors, spoil_offsets(offs)

    shared = Config("shared", backend="cuda")
    results = [
        *run(*drawn(392, 2824), shared),
        *run(*drawn(136, 72, torch.float32, spare_rows=5), Config("strict", backend="cuda")),
        *run(*drawn(37, 75, torch.float16), Config("shared", wgrad="high", backend="cuda")),
    ]
    for hidden, intermediate, activation, bias, saved in [
        (264, 256, "swiglu", False, "high"),
        (77, 200, "geglu", True, "high"),
        (136, 168, "gpt_oss", True, "mxfp8"),
        (72, 136, "relu2", False, "high"),
    ]:
        config, options = Config("shared", backend="cuda", saved=saved), {"activation": activation, "bias": bias}
        layer, x, index, weights, dy = layer_problem(201, hidden, intermediate, 3, 2, device, config, **options)
        index[::5, 0] = 3
        results += run_layer(layer, x, spoil_ids(index), weights.bfloat16() if bias else weights, dy)

    x, w, dy, offs = drawn(264, 136, spare_rows=130)
    bias = torch.ones(len(SIZES), 136, device=device, requires_grad=True)
    main_grad = torch.zeros(w.mT.shape, device=device).mT
    moe_mx.grouped_mm(x, w.requires_grad_(), offs=offs, bias=bias, main_grad=main_grad, config=shared).backward(dy)

    ops.quantize(w.detach()[:, 1:, 3:].mT, Region.BLOCK, "floor", "cuda")
    codes, scales = (t[0] for t in ops.quantize(x[None], Region.ROW, "rceil", "cuda"))
    groups = ops.plan_groups(offs, len(x), "cuda")
    ops.quantize_tokens(Tokens(codes, scales), groups, Region.ROW, Region.ROW, "rceil", "cuda")
    routing = ops.route(spoil_ids(torch.randint(4, (len(x), 9), device=device)), 3, "cuda")
    routed = ops.plan_groups(spoil_offsets(routing.offs), len(routing.tokens), "cuda")
    quantize.scatter(RoutedTokens.of(Tokens(x.detach()), routing.tokens, routing.rows), routed, "rceil")
    ops.to_blocked(scales[None], "cuda")
    for stored in (torch.uint8, torch.bfloat16):
        ops.update_tiles(
            **tree_map_only(torch.Tensor, lambda x: x.to(device), problems.update_tiles(stored)),
            backend="cuda.update_tiles",
        )
    ops.to_blocked_groups(scales, groups, 0, "cuda")
    ops.to_blocked_groups(scales.T, groups, 1, "cuda")
    return [
        *results,
        *adapted(device, spoil_ids),
        *stored_weights(device, spoil_offsets),
        with_swiglu(device, spoil_offsets),
        bias.grad,
        main_grad,
    ]


def adapted(device, spoil_ids):
    """MXFP4 experts with a low-rank update."""
    layer, x, index, weights, dy = layer_problem(201, 160, 96, 3, 2, device, Config("shared", backend="cuda"))
    both, leaves = [], [x.requires_grad_()]
    for w in (layer.gate_up_proj, layer.down_proj):
        codes, scales = reference.quantize(w.detach(), Region.BLOCK, "rceil", "e2m1")
        a, b = (w.new_ones(3, 24, size).requires_grad_() for size in (w.shape[2], w.shape[1]))
        both.append(Weight(None, codes=codes, scales=scales, format="e2m1", low_rank=LowRank(a, b.mT)))
        leaves += a, b
    y = expert_mlp(x, spoil_ids(index), weights, MLP(*both, config=layer.config))
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def stored_weights(device, spoil_offsets):
    x, w, _, offs = problem(SIZES, 272, 144, device, spare_rows=3)
    groups = ops.plan_groups(spoil_offsets(offs), len(x), "cuda")
    a, _ = ops.quantize_tokens(Tokens(x), groups, Region.ROW, None, "rceil", "cuda")
    codes, scales = w.mT.to(torch.float8_e4m3fn).view(torch.uint8), torch.ones(len(SIZES), 2, 3, device=device)
    powers = StoredWeights(codes.contiguous(), torch.full_like(scales, 120, dtype=torch.uint8))
    packed = [
        StoredWeights(*reference.quantize(F.pad(each, (0, 16)), Region.BLOCK, "rceil", "e2m1"), 2) for each in (w.mT, w)
    ]
    results = []
    for kernel, stored, dtype in [
        (converting.weights_gemm, packed[0], torch.bfloat16),
        (converting.weights_gemm, packed[1].transposed(), torch.bfloat16),
        (weights_gemm_widened, packed[0], torch.bfloat16),
        (converting.weights_gemm, StoredWeights(w.mT.contiguous()), torch.bfloat16),
        (converting.weights_gemm, StoredWeights(w.mT.float()), torch.float32),
        (converting.weights_gemm, StoredWeights(codes, scales), torch.bfloat16),
        (converting.weights_gemm_once, StoredWeights(w.mT), torch.bfloat16),
        (converting.weights_gemm_once, powers._replace(values=codes), torch.bfloat16),
        (converting.weights_gemm_once, powers, torch.bfloat16),
    ]:
        results.append(x.new_empty((len(x), 144), dtype=dtype))
        kernel(a, stored, "rceil", groups, torch.ones(len(SIZES), 144, device=device), results[-1], "cuda")
    return results


def with_swiglu(device, spoil_offsets):
    """Enough groups that they share the slots of their codes."""
    x, w, _, offs = problem(SIZES * 60, 272, 512, device, spare_rows=3)
    groups = ops.plan_groups(spoil_offsets(offs), len(x), "cuda")
    a, _ = ops.quantize_tokens(Tokens(x), groups, Region.ROW, None, "rceil", "cuda")
    h, bias = x.new_empty((len(x), 512)), torch.ones(len(w), 512, device=device)
    weights = RowWeights(torch.ones(len(x), device=device), torch.randperm(len(x), device=device).int())
    converting.swiglu_gemm(a, StoredWeights(w.mT), "rceil", groups, bias, h, SWIGLU, weights, "cuda")
    return h
