"""Experts that hold only codes: their results, and all that a module must still survive."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_mx
from tests.frozen import oracle
from tests.helpers import LAYER_TOLERANCE, assert_close, assert_same, backends, devices, layer_problem, scale_modes
from tests.integrations.checkpoints.published import held_values, model_of, publish_fp8, publish_mxfp4
from tests.integrations.models import EXPERTS, batch, logits

formats = pytest.mark.parametrize("format", ["e4m3", "e2m1"])


def run(layer, x, index, weights, dy):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = layer(x, index, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights), dy.to(y))


def assert_multiplies(layer, up, down, scales, device, **options):
    """Output and gradients are those of exactly these values. Rounding them to e4m3 again would add over 2%."""
    _, *inputs = layer_problem(150, up.shape[2], 1, len(up), 2, "cpu", dtype=torch.float32)
    expected = run(lambda *args: oracle.experts(*args, up, down, scales, **options), *inputs)
    for actual, wanted in zip(run(layer, *(x.to(device) for x in inputs)), expected, strict=True):
        assert_close(actual.cpu(), wanted, LAYER_TOLERANCE)


@backends
@scale_modes
@formats
def test_results_match_the_oracle(device, backend, scales, format):
    layer = moe_mx.Experts(4, 160, 96, config=moe_mx.Config(scales, backend=backend), device=device)
    up, down = (oracle.ROUNDED[format](w) for w in (layer.gate_up_proj, layer.down_proj))
    report = moe_mx.quantize_experts(layer, format)
    assert report.converted == {"": f"frozen {format} codes"}
    assert torch.equal(held_values(layer, "gate_up_proj"), up) and torch.equal(held_values(layer, "down_proj"), down)
    assert_multiplies(layer, up, down, scales, device)


@devices
@scale_modes
@pytest.mark.parametrize("stored", ["float32", "ue8m0"])
def test_published_block_fp8_is_multiplied_as_it_is(device, scales, stored, tmp_path):
    values = publish_fp8(tmp_path, stored, hidden=160, intermediate=192)
    model = moe_mx.load_pretrained(tmp_path, config=moe_mx.Config(scales), device_map=device)
    up, down = (values[f"{EXPERTS[1]}.{name}"] for name in ("gate_up_proj", "down_proj"))
    assert_multiplies(model.get_submodule(EXPERTS[1]), up, down, scales, device)


@devices
@pytest.mark.parametrize(("spread", "scales"), [(14, "shared"), (20, "strict")])
def test_published_mxfp4_takes_strict_scales_only_where_shared_would_round(device, spread, scales, tmp_path):
    values = publish_mxfp4(tmp_path, spread)
    model = moe_mx.load_pretrained(tmp_path, device_map=device)
    report = moe_mx.convert(model, moe_mx.Config("shared"))
    assert ("under strict scales" in report.converted[EXPERTS[0]]) == (scales == "strict")
    layer = model.get_submodule(EXPERTS[0])
    up, down = (values[f"{EXPERTS[0]}.{name}"] for name in ("gate_up_proj", "down_proj"))
    biases = layer.gate_up_proj_bias.cpu().double(), layer.down_proj_bias.cpu().double()
    assert_multiplies(layer, up, down, scales, device, activation=oracle.gpt_oss, biases=biases)


@devices
@scale_modes
@pytest.mark.parametrize("spread", [14, 20])
def test_every_mxfp4_weight_reaches_forward_and_dgrad_exactly(device, scales, spread):
    """An error in the least blocks would vanish in a norm, so one-hot rows pick each weight out."""
    from moe_mx.functional.projection import project
    from moe_mx.kernels.operands import Tokens
    from tests.integrations.checkpoints.published import mxfp4

    layer = moe_mx.Experts(1, 160, 96, config=moe_mx.Config(scales), device=device)
    moe_mx.quantize_experts(layer, "e2m1")
    blocks, block_scales, values = mxfp4(1, 192, 160, spread)
    layer.load_state_dict({"gate_up_proj": blocks.flatten(2), "gate_up_proj_scales": block_scales}, strict=False)
    x, offs = torch.eye(192, 160, device=device).requires_grad_(), torch.tensor([192], dtype=torch.int32, device=device)
    y = project(Tokens(x), layer.mlp().up, offs, torch.float32, layer.mlp().config)
    y.backward(torch.eye(192, device=device))
    assert torch.equal(y[:160].T.cpu().double(), values[0])
    # dgrad's blocks run down the columns, where strict scales too hold a range of only 2^14.
    torch.testing.assert_close(x.grad.cpu().double(), values[0], rtol=0, atol=0 if spread == 14 else 2.0**-22)


@devices
def test_e4m3_codes_give_the_bits_of_a_forward_under_shared_scales(device):
    layer, *inputs = layer_problem(150, 160, 96, 4, 2, device, moe_mx.Config("shared"))
    before = run(layer, *inputs)
    moe_mx.quantize_experts(layer)
    assert_same(run(layer, *inputs), before)


@formats
def test_one_copy_of_the_codes_is_all_that_is_held(format):
    layer, x, index, weights, _ = layer_problem(8, 256, 128, 4, 2, "cpu")
    count = sum(p.numel() for p in layer.parameters())
    moe_mx.quantize_experts(layer, format)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x.requires_grad_(), index, weights)
    state = layer.state_dict().values()
    assert not any(t.is_floating_point() or t.requires_grad for t in state)
    assert sum(t.nbytes for t in state) / count == pytest.approx({"e4m3": 1, "e2m1": 17 / 32}[format], abs=1e-3)
    own = {t.data_ptr() for t in state}
    assert sum(t.nbytes for t in saved if t.data_ptr() not in own) < count / 20


@devices
@formats
def test_the_module_is_cast_moved_copied_saved_and_recomputed(device, format):
    layer, *inputs = layer_problem(40, 64, 32, 4, 2, device)
    moe_mx.quantize_experts(layer, format)
    expected = run(layer, *inputs)
    file = io.BytesIO()
    torch.save(layer, file)
    empty = moe_mx.Experts(4, 64, 32, device="meta")
    moe_mx.quantize_experts(empty, format)
    empty.to_empty(device=device).load_state_dict(layer.state_dict())
    for other in (
        copy.deepcopy(layer).half().cpu().to(device, torch.bfloat16),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        empty,
        lambda *args: checkpoint(layer, *args, use_reentrant=False),
        torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"),
    ):
        assert_same(run(other, *inputs), expected)


def test_floats_are_not_loaded_into_codes():
    layer = moe_mx.Experts(4, 64, 32)
    floats = copy.deepcopy(layer.state_dict())
    moe_mx.quantize_experts(layer)
    codes = layer.gate_up_proj.clone()
    with pytest.raises(ValueError, match=r"gate_up_proj has dtype torch\.float32 in the state_dict"):
        layer.load_state_dict(floats, strict=False)
    assert torch.equal(layer.gate_up_proj, codes)


def test_a_moe_still_trains_its_router_and_tied_experts_stay_tied():
    layers = torch.nn.Sequential(*(moe_mx.MoE(64, 32, 4, 2) for _ in range(2)))
    layers[1].experts.down_proj = layers[0].experts.down_proj
    moe_mx.quantize_experts(layers)
    assert layers[1].experts.down_proj is layers[0].experts.down_proj
    layers(torch.randn(20, 64)).square().sum().backward()
    trained = {name for name, p in layers.named_parameters() if p.grad is not None and p.grad.any()}
    assert trained == {"0.router.weight", "1.router.weight"}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4", "nemotron_h"])
def test_a_transformers_model_keeps_its_logits_and_generates(family):
    model = model_of(family, 64, 96, **{"num_hidden_layers": 4} if family == "nemotron_h" else {})
    moe_mx.convert(model, moe_mx.Config("shared"))
    expected = logits(model)
    moe_mx.quantize_experts(model)
    # Tiles are square, so they are the same whichever way the floats were stored.
    assert torch.equal(logits(model), expected)
    assert model.generate(batch()[:, :4], max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (2, 6)
    with pytest.raises(ValueError, match="hold only codes"):
        moe_mx.unconvert(model)


def test_layers_that_the_filter_kept_stay_floats():
    model = model_of()
    moe_mx.convert(model, filter=lambda name, _: name == EXPERTS[1])
    report = moe_mx.quantize_experts(model)
    assert (list(report.converted), list(report.skipped)) == ([EXPERTS[1]], [EXPERTS[0]])
    assert model.get_submodule(EXPERTS[0]).down_proj.requires_grad


def test_a_refusal_changes_nothing():
    model = model_of(intermediate=48)
    before = logits(model)
    with pytest.raises(ValueError, match="down_proj takes 48 inputs, but e2m1 needs a multiple of 32"):
        moe_mx.quantize_experts(model, "e2m1")
    with pytest.raises(ValueError, match="format is 'int4'"):
        moe_mx.quantize_experts(model, "int4")
    with pytest.raises(ValueError, match="nothing to convert"):
        moe_mx.quantize_experts(torch.nn.Linear(4, 4))
    assert torch.equal(logits(model), before)
    moe_mx.quantize_experts(model)
    with pytest.raises(ValueError, match="rounded a second time"):
        moe_mx.quantize_experts(model, "e2m1")


@backends
@scale_modes
@pytest.mark.parametrize("hidden", [160, 75])
def test_training_sees_mxfp4_weights_and_passes_their_gradient_straight_through(device, backend, scales, hidden):
    config = moe_mx.Config(scales, backend=backend, weights="e2m1")
    layer, x, index, weights, dy = layer_problem(150, hidden, 96, 4, 2, device, config, torch.float32)
    rounded = copy.deepcopy(layer)
    rounded.config = moe_mx.Config(scales, backend=backend)
    rounded.load_state_dict({name: oracle.in_mxfp4(w) for name, w in layer.state_dict().items()})
    assert_multiplies(layer, *(w.detach().cpu().double() for w in rounded.parameters()), scales, device)
    gradients = (torch.autograd.grad(m(x, index, weights), list(m.parameters()), dy) for m in (layer, rounded))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected)


@devices
@pytest.mark.parametrize("op", ["grouped_mm", "linear"])
def test_the_ops_see_mxfp4_weights_too(device, op):
    x, w = torch.randn(40, 64, device=device), torch.randn(1, 96, 64, device=device)
    offs = torch.tensor([40], dtype=torch.int32, device=device)

    def results(w, config):
        x_, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        y = (
            moe_mx.linear(x_, w[0], config=config)
            if op == "linear"
            else moe_mx.grouped_mm(x_, w.mT, offs=offs, config=config)
        )
        return y, *torch.autograd.grad(y, (x_, w), y.detach())

    expected = results(oracle.in_mxfp4(w).to(w), moe_mx.Config())
    for actual, wanted in zip(results(w, moe_mx.Config(weights="e2m1")), expected, strict=True):
        assert_close(actual, wanted)
