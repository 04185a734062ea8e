import pytest
import torch

import moe_mx
from moe_mx import scaled_mm
from tests.helpers import assert_close, devices

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
layouts = pytest.mark.parametrize("b_layout", ["KN", "NK"])
shapes = pytest.mark.parametrize(("m", "n", "k"), [(70, 144, 288), (1, 131, 203)])


def as_given(x, b_layout):
    """x: [N, K]."""
    return x.T.contiguous() if b_layout == "KN" else x


def check(a, b, *scales, expected, **options):
    bias = torch.randn(expected.shape[1], device=expected.device) * expected.std().float()
    assert_close(scaled_mm(a, b, *scales, **options), expected)
    for alpha in (-0.5, torch.tensor([-0.5], device=expected.device)):
        y = scaled_mm(a, b, *scales, alpha=alpha, bias=bias, out_dtype=torch.float32, **options)
        assert y.dtype == torch.float32 and y.is_contiguous()
        assert_close(y, -0.5 * expected + bias, 1e-3)


@devices
@layouts
@shapes
@pytest.mark.parametrize("formats", [("e4m3", "e4m3"), ("e2m1", "e5m2")])
def test_mx_tensors(device, b_layout, m, n, k, formats):
    a, b = (
        moe_mx.quantize(torch.randn(rows, k, device=device), format=f) for rows, f in zip((m, n), formats, strict=True)
    )
    expected = a.dequantize().double() @ b.dequantize().double().T
    check(a, b.mT if b_layout == "KN" else b, expected=expected, b_layout=b_layout)


@devices
@layouts
@shapes
@pytest.mark.parametrize("block", [(128, 128), (48, 50)])
def test_block_scales_with_ragged_edges(device, b_layout, m, n, k, block):
    a, b = (torch.randn(rows, k, device=device).to(E4M3) for rows in (m, n))
    scale_a, scale_b = (torch.rand(rows, -(-k // block[1]), device=device) for rows in (m, -(-n // block[0])))
    left = a.double() * torch.kron(scale_a, torch.ones(1, block[1], device=device))[:, :k]
    right = b.double() * torch.kron(scale_b, torch.ones(block, device=device))[:n, :k]
    b, scale_b = as_given(b, b_layout), as_given(scale_b, b_layout)
    check(a, b, scale_a, scale_b, expected=left @ right.T, b_layout=b_layout, block=block)


@devices
@layouts
@shapes
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_one_scale_a_tensor(device, b_layout, m, n, k, dtype):
    a, b = (torch.randn(rows, k, device=device).to(dtype) for rows in (m, n))
    scales = torch.tensor([0.3, 7.0], device=device)
    check(a, as_given(b, b_layout), *scales, expected=2.1 * a.double() @ b.double().T, b_layout=b_layout)


@devices
@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_plain_floats(device, b_layout, dtype):
    a, b = (torch.randn(rows, 75, device=device, dtype=dtype) for rows in (37, 50))
    check(a, as_given(b, b_layout), expected=a.double() @ b.double().T, b_layout=b_layout)
    assert scaled_mm(a, b.T).dtype == dtype


@devices
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 16), (3, 0, 16), (3, 16, 0)])
def test_empty_operands(device, m, n, k):
    a, b = torch.ones(m, k, device=device), torch.ones(k, n, device=device)
    for operands in [(a, b), (moe_mx.quantize(a), moe_mx.quantize(b, -2))]:
        assert scaled_mm(*operands, bias=b.new_ones(n)).tolist() == [[1] * n] * m


@pytest.mark.gpu
def test_hopper_takes_a_fast_kernel_for_each_kind():
    x = torch.randn(256, 256, device="cuda").bfloat16()
    fp8, scales, tiles = x.to(E4M3), torch.ones(256, 2, device="cuda"), moe_mx.quantize(x, region="tile")
    for args, name in [
        ((x, x), "aten.mm"),
        ((fp8, fp8, scales[0, 0], scales[0, 1]), "aten.scaled_mm"),
        ((fp8, fp8, scales, scales[:2]), "triton.scaled_mm_blocks"),
        ((tiles, tiles.mT), "cuda.scaled_mm_as_group"),
        ((moe_mx.quantize(x, format="e2m1"), tiles.mT), "triton.scaled_mm_bf16"),
    ]:
        moe_mx.kernels_used(reset=True)
        scaled_mm(*args)
        assert name in [choice.kernel.name for choice in moe_mx.kernels_used()]


def test_compiles_to_one_graph():
    def both(x, w, scale):
        mx = scaled_mm(moe_mx.quantize(x), moe_mx.quantize(w, -2, "e2m1"), alpha=2.0)
        return mx + scaled_mm(x.to(E4M3), w.to(E4M3), scale, scale)

    inputs = torch.randn(5, 64), torch.randn(64, 7), torch.tensor(0.5)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs))


X, ONE = torch.ones(4, 256), torch.ones(())
FP8, MX = X.to(E4M3), moe_mx.quantize(X)


@pytest.mark.parametrize(
    ("args", "options", "kind", "message"),
    [
        ((X, X), {}, ValueError, "a has K=256 and b_layout is 'KN'"),
        ((X, X.T.half()), {}, TypeError, "b has dtype torch.float16"),
        ((X, X.T, ONE, ONE), {}, ValueError, "are for FP8"),
        ((FP8, FP8.T), {}, TypeError, "scale_a is a NoneType"),
        ((FP8, FP8.T, X[:, :2], X[:1, :2]), {}, ValueError, r"scale_b .* \[blocks of K=2, blocks of N=1\]"),
        ((FP8, FP8.T, ONE, ONE), {"block": (0, 1)}, ValueError, "block_n is 0"),
        ((MX, X.T), {}, TypeError, "b is a Tensor, but must be an MXTensor"),
        ((MX, MX), {}, ValueError, "see b_layout"),
        ((X, X.T), {"alpha": torch.ones(2)}, ValueError, "values in alpha"),
        ((X, X.T), {"bias": torch.ones(3)}, ValueError, "bias has shape"),
        ((X, X.T), {"out_dtype": E4M3}, TypeError, "out_dtype"),
        ((X.clone().requires_grad_(), X.T), {}, ValueError, "a requires grad"),
    ],
)
def test_bad_arguments_are_named(args, options, kind, message):
    with pytest.raises(kind, match=message):
        scaled_mm(*args, **options)
