"""Trainable codes in a module: what goes in, what the GEMMs read, and what is stored."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load, save

import moe_mx
from moe_mx import Config, TileAdafactor
from moe_mx.formats.codes import Codes
from moe_mx.formats.gathered import GatheredCodes, with_codes
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.formats.weight import Weight
from moe_mx.nn.frozen import Frozen, codes_of, freeze, parameters_of
from tests.helpers import assert_close, assert_same, backends, devices, layer_problem, run_layer, scale_modes
from tests.optim import oracle


def trainable(layer):
    layer = copy.deepcopy(layer)
    moe_mx.quantize_experts(layer, trainable=True)
    return layer


def stepped(layer, x, index, weights, dy, lr=1e-3):
    layer(x, index, weights).backward(dy)
    TileAdafactor(layer.parameters(), lr).step()
    layer.zero_grad()
    return layer


@devices
def test_bfloat16_keeps_its_values_and_its_codes_in_two_bytes(device):
    w = (0.02 * torch.randn(2, 150, 200, device=device)).bfloat16()
    w[0, :128, :128], w[w.abs() < 1e-6] = 0, 0
    held = TrainableCodes.of(w)
    assert_same(held.parts[::2], Codes.of(w, "e4m3")[:2])
    assert torch.equal(held.floats(torch.bfloat16), w) and torch.equal(held, w)
    assert torch.equal(held.floats().double().cpu(), oracle.values(*held.parts))
    assert held.codes.nbytes + held.remainder.nbytes == w.nbytes
    assert_close(TrainableCodes.of(w := torch.randn(2, 150, 200, device=device)).floats(), w, 2.0**-12)


@backends
@scale_modes
@pytest.mark.parametrize(
    ("hidden", "intermediate", "options"),
    [(256, 128, {}), (72, 136, {"activation": "gpt_oss", "bias": True}), (37, 20, {"activation": torch.tanh})],
)
def test_the_gemms_read_the_codes_and_the_gradient_is_that_of_their_values(
    device, backend, scales, hidden, intermediate, options
):
    config = Config(scales, backend="auto" if backend == "cuda" and hidden % 8 else backend)
    floats, *inputs = layer_problem(70, hidden, intermediate, 3, 2, device, config, **options)
    layer = stepped(trainable(floats), *inputs)
    for name in (layer.up_name, "down_proj"):
        assert getattr(layer, name).remainder.any()
        floats.get_parameter(name).data = codes_of(layer, name).values(torch.bfloat16)
        if layer.has_bias:
            floats.get_parameter(f"{name}_bias").data = layer.get_parameter(f"{name}_bias").data
    for ours, theirs in zip(run_layer(layer, *inputs), run_layer(floats, *inputs), strict=True):
        assert type(ours) is torch.Tensor
        assert_close(ours, theirs, 1e-6 if device == "cpu" else 1e-2)


@devices
def test_an_expert_without_tokens_rests(device):
    layer, x, index, weights, dy = layer_problem(30, 64, 32, 3, 1, device)
    layer = trainable(layer)
    before = layer.down_proj.floats()
    layer(x, index.clamp(max=1), weights).backward(dy)
    TileAdafactor(layer.parameters(), 0.01, weight_decay=1.0).step()
    assert [torch.equal(*pair) for pair in zip(layer.down_proj.floats(), before, strict=True)] == [False, False, True]


@devices
def test_published_codes_keep_their_values_and_their_padding_stays_zero(device):
    layer, *inputs = layer_problem(30, 64, 40, 2, 2, device, bias=True)
    frozen = Frozen("e4m3", {"gate_up_proj": (2, 80, 64), "down_proj": (2, 64, 40)}, torch.bfloat16, False, True)
    held = {
        name: Codes.of(frozen.pad(getattr(layer, name), dim), "e4m3")
        for name, dim in zip(frozen.shapes, (1, 2), strict=True)
    }
    held = {name: codes._replace(scales=codes.float_scales() * 0.83) for name, codes in held.items()}
    freeze(layer, frozen, {name: parameters_of(codes) for name, codes in held.items()})
    ours = trainable(layer)
    assert torch.equal(ours.down_proj.floats(), held["down_proj"].values())
    assert torch.equal(ours(*inputs[:3]), layer(*inputs[:3]))
    before = ours.down_proj.floats()
    stepped(ours, *inputs, lr=1e-6)
    assert_close(ours.down_proj.floats(), before, 3e-4)
    stepped(ours, *inputs)
    assert not ours.down_proj.floats()[..., 40:].any() and not ours.gate_up_proj.floats()[:, 40:128].any()
    assert not torch.equal(ours.down_proj_bias, layer.down_proj_bias)


def test_freezing_keeps_the_codes_and_mxfp4_keeps_its_values():
    layer, *inputs = layer_problem(30, 64, 32, 2, 2, "cpu")
    trained = stepped(trainable(layer), *inputs)
    y = trained(*inputs[:3])
    assert "frozen e4m3" in str(moe_mx.quantize_experts(trained))
    assert torch.equal(trained(*inputs[:3]), y) and all(p.dtype == torch.uint8 for p in trained.parameters())
    moe_mx.quantize_experts(layer, "e2m1")
    assert torch.equal(trainable(layer).down_proj.floats(), codes_of(layer, "down_proj").values())


@devices
def test_copies_casts_and_files_keep_every_bit(device):
    floats, *inputs = layer_problem(30, 64, 32, 2, 2, device)
    layer = stepped(trainable(floats), *inputs)
    state = copy.deepcopy(layer.state_dict())
    assert [key for key in state if "down" in key] == ["down_proj", "down_proj_scales", "down_proj_remainder_v1"]
    with torch.device("meta"):
        loaded, assigned = (trainable(moe_mx.Experts(2, 64, 32, dtype=torch.bfloat16)) for _ in range(2))
    loaded.to_empty(device=device).reset_parameters()
    loaded.load_state_dict(load(save(state)))
    assigned.load_state_dict(copy.deepcopy(state), assign=True)
    moved = copy.deepcopy(layer).cpu().float().to(device, torch.bfloat16)
    for other in (loaded, assigned, moved, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(map(other.state_dict().get, state), state.values())
        assert isinstance(other.down_proj, torch.nn.Parameter)
        assert not torch.equal(stepped(other, *inputs).down_proj.floats(), layer.down_proj.floats())
    assert_same(layer.state_dict().values(), state.values())

    for order in (1, -1):  # as from several files
        for p in loaded.parameters():
            p.detach().zero_()
        for key in list(state)[::order]:
            loaded.load_state_dict({key: state[key]}, strict=False)
        assert_same(map(loaded.state_dict().get, state), state.values())

    loaded.load_state_dict(floats.state_dict())
    assert_same(loaded.state_dict().values(), trainable(floats).state_dict().values())
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj_remainder_v1"):
        loaded.load_state_dict({key.replace("v1", "v2") if "down" in key else key: x for key, x in state.items()})
    with pytest.raises(ValueError, match=r"down_proj_scales has shape \[2, 1\]"):
        loaded.load_state_dict(state | {"down_proj_scales": state["down_proj_scales"][:, 0]})
    with pytest.raises((TypeError, ValueError), match=r"gate_up_proj has dtype torch.float32"):
        loaded.load_state_dict({key: x.float() for key, x in state.items()}, strict=False)


def test_tied_experts_stay_tied():
    layers = torch.nn.ModuleList(moe_mx.Experts(2, 32, 32) for _ in range(3))
    layers[1].down_proj = layers[0].down_proj
    moe_mx.quantize_experts(layers, trainable=True)
    assert layers[1].down_proj is layers[0].down_proj and len(list(layers.parameters())) == 5


@pytest.mark.parametrize("codes_first", [False, True])
def test_experts_that_the_user_has_frozen_stay_so_unless_all_are(codes_first):
    layers = torch.nn.ModuleList(moe_mx.Experts(2, 32, 32, bias=True) for _ in range(2))
    assert all(p.requires_grad for p in trainable(copy.deepcopy(layers).requires_grad_(False)).parameters())
    layers = trainable(layers) if codes_first else layers
    layers[0].requires_grad_(False), layers[1].down_proj_bias.requires_grad_(False)
    trained = {name for name, p in trainable(layers).named_parameters() if p.requires_grad}
    assert trained == {"1.gate_up_proj", "1.gate_up_proj_bias", "1.down_proj"}


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_optimizer_that_was_made_before_the_codes_raises(steps_before, in_backward):
    layer, x = moe_mx.MoE(32, 32, 2, 2, balance=None), torch.randn(8, 32)
    optimizer = TileAdafactor(layer.parameters(), 0.01, in_backward=in_backward)

    def step():
        layer(x).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()

    for _ in range(steps_before):
        step()
    moe_mx.quantize_experts(layer, trainable=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"quantize_experts has replaced.*make the optimizer after"):
            step()


def test_small_steps_that_are_copied_in_from_float32_add_up():
    p = TrainableCodes.of(1.1 + 0.3 * torch.rand(1, 64, 64))
    before = p.floats()
    for _ in range(50):
        p.copy_(p.float() - 2.0**-13 * torch.rand(p.shape))  # an eighth of the last bit, on average
    assert (before - p.floats()).mean() == pytest.approx(50 * 2.0**-14, rel=0.05)


WRITES = {
    "AdamW": lambda p: torch.optim.AdamW([p]).step(),
    "fused AdamW": lambda p: torch.optim.AdamW([p], fused=True).step(),
    "SGD on lists": lambda p: torch.optim.SGD([p], foreach=True).step(),
    "Adafactor": lambda p: torch.optim.Adafactor([p]).step(),
    "through data": lambda p: p.data.sub_(p.grad),
    "assigning data": lambda p: setattr(p, "data", p - p.grad),
    "through a flat view": lambda p: p.data.view(-1).add_(1),
    "a part of a tile": lambda p: p.data[0, :5].zero_(),
    "as out": lambda p: torch.add(p.grad, 1, out=p.data),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_other_way_to_train_them_raises_and_names_ours(write):
    p = trainable(moe_mx.Experts(2, 32, 32)).down_proj
    p.grad, before = torch.ones_like(p), p.floats()
    with pytest.raises(RuntimeError, match=r"moe_mx\.TileAdafactor"):
        write(p)
    assert torch.equal(p.floats(), before)


@devices
def test_they_run_compiled_and_in_inference_mode(device):
    layer, *inputs = layer_problem(30, 64, 32, 2, 2, device)
    layer, compiled = trainable(layer), trainable(layer)
    compiled.compile(backend="aot_eager" if device == "cpu" else "inductor", fullgraph=True)
    for each in (layer, compiled):
        optimizer = TileAdafactor(each.parameters(), 0.01, in_backward=True)
        for _ in range(2):
            each(*inputs[:3]).backward(inputs[3])
            optimizer.step()
    assert_same(compiled.state_dict().values(), layer.state_dict().values())
    y = layer(*inputs[:3])
    with torch.inference_mode():
        assert torch.equal(layer(*inputs[:3]), y)
        assert_same(layer.state_dict().values(), compiled.state_dict().values())


@pytest.mark.parametrize(
    ("options", "format", "message"),
    [
        ({}, "e2m1", "format is 'e2m1', but must be 'e4m3' with trainable=True"),
        ({"use_main_grad": True}, "e4m3", "use_main_grad=True"),
        ({"config": Config(weights="e2m1")}, "e4m3", "weights='e2m1'"),
    ],
)
def test_what_cannot_be_trained_is_refused(options, format, message):
    layer = moe_mx.Experts(2, 32, 32, **options)
    with pytest.raises(ValueError, match=message):
        moe_mx.quantize_experts(layer, format, trainable=True)
    assert type(layer.down_proj) is torch.nn.Parameter


@pytest.mark.parametrize("transposed", [False, True])
def test_wgrad_writes_the_gradient_of_codes_in_their_own_layout(transposed):
    """In any other, autograd would copy it, which takes longer than all the GEMMs."""
    codes = torch.zeros(2, 128, 256, dtype=torch.uint8)
    w = GatheredCodes(codes, codes.new_zeros(2, 1, 2), torch.bfloat16)
    w = w.transpose(1, 2) if transposed else w
    assert with_codes(Weight(w)).empty_gradient().stride() == w.stride()
