import copy
import pickle
import subprocess
import sys
from pathlib import Path
from types import MethodType

import pytest
import torch
from torch import nn

import moe_mx
from tests.helpers import assert_close, assert_same
from tests.integrations.models import EXPERTS, gradients, logits, model_of, quantized_layers

# Llama 4 is converted by a change of class, and the others through the experts interface.
both_adapters = pytest.mark.parametrize("family", ["mixtral", "llama4"])


def python(code, *args):
    root = Path(moe_mx.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", code, *args], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@both_adapters
def test_parameters_and_optimizer_stay_valid(family):
    model = model_of(family)
    parameters, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    moe_mx.convert(model)
    assert list(model.state_dict()) == list(state)
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert_same(model.state_dict().values(), state.values())
    gradients(model)
    optimizer.step()
    assert all(not torch.equal(parameters[name], state[name]) for name in parameters if ".experts." in name)


@both_adapters
def test_unconvert_restores_the_model(family):
    model = model_of(family)
    before, text, attributes = logits(model), repr(model), [set(vars(module)) for module in model.modules()]
    report = moe_mx.convert(model, linears="*.q_proj")
    assert quantized_layers(model) == [True, True]
    assert moe_mx.unconvert(model) == list(report.converted)
    assert torch.equal(logits(model), before)
    assert repr(model) == text and [set(vars(module)) for module in model.modules()] == attributes
    assert moe_mx.unconvert(model) == []


@both_adapters
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_converted_and_independent(family, clone):
    model = model_of(family)
    plain = copy.deepcopy(model)
    moe_mx.convert(model, moe_mx.Config(rounding="floor"), linears="*.q_proj")
    twin = clone(model)
    expected = logits(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(logits(twin), expected)
    moe_mx.unconvert(twin)
    assert torch.equal(logits(twin), logits(plain))
    assert quantized_layers(model) == [True, True]


def test_a_pickle_runs_in_a_process_that_never_called_convert(tmp_path):
    model = model_of()
    moe_mx.convert(model)
    inputs = torch.randn(8, 64), torch.randint(4, (8, 2)), torch.rand(8, 2)
    experts = model.get_submodule(EXPERTS[0])
    torch.save((experts, inputs, experts(*inputs).detach()), tmp_path / "experts.pt")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); assert torch.allclose(m(*x), y)"
    python(code, tmp_path / "experts.pt")


def test_no_framework_is_imported_until_it_is_used():
    python(
        "import sys, torch, moe_mx; moe_mx.convert(torch.nn.Linear(8, 8), linears='*');"
        "assert not {'transformers', 'torchtitan', 'megatron', 'peft'} & sys.modules.keys()"
    )


@both_adapters
def test_filter_keeps_layers_unquantized_and_converting_again_applies_new_choices(family):
    model = model_of(family)
    report = moe_mx.convert(model, filter=lambda name, _: ".layers.1." in name)
    assert quantized_layers(model) == [False, True]
    assert list(report.skipped.values()) == ["the filter keeps it unquantized"]
    moe_mx.convert(model, filter=lambda name, _: ".layers.0." in name)
    assert quantized_layers(model) == [True, False]


def test_filter_gives_a_layer_its_own_config():
    model, floor = model_of(), moe_mx.Config(rounding="floor", wgrad="high")
    report = moe_mx.convert(model, filter=lambda name, _: floor if name == EXPERTS[1] else True)
    inputs = torch.randn(40, 64), torch.randint(4, (40, 2)), torch.rand(40, 2)
    for name, config in zip(EXPERTS, (None, floor), strict=True):
        expected = moe_mx.Experts(4, 64, 96, config=config)
        expected.load_state_dict(model.get_submodule(name).state_dict())
        assert torch.equal(model.get_submodule(name)(*inputs), expected(*inputs))
    why_high = 'wgrad="high" keeps the unquantized inputs of both GEMMs'
    assert str(report).splitlines() == [
        "moe_mx: 2 converted, 0 skipped",
        f"  converted {EXPERTS[0]}: fused SwiGLU experts",
        f"  converted {EXPERTS[1]}: unfused experts as two grouped GEMMs, since {why_high}, {floor}",
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"filter": lambda name, _: True if name == EXPERTS[0] else None}, TypeError, "filter returned None for 'mod"),
        ({"filter": lambda *_: False}, ValueError, "(?s)nothing to convert.*the filter keeps it"),
        ({"filter": "layers.0"}, TypeError, "filter is a str"),
        ({"config": "strict"}, TypeError, "config is a str"),
        ({"linears": True}, TypeError, "linears is True"),
        (
            {"linears": ["*.q_proj", "*.qproj"]},
            ValueError,
            r"'\*.qproj', which names no.*model.layers.\*.self_attn.q_p",
        ),
    ],
)
def test_a_refusal_changes_nothing(options, error, message):
    model = model_of()
    with pytest.raises(error, match=message):
        moe_mx.convert(model, **options)
    assert quantized_layers(model) == [False, False]


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="nothing to convert in Sequential"):
        moe_mx.convert(nn.Sequential(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=r"experts: it is a moe_mx\.Experts already"):
        moe_mx.convert(moe_mx.MoE(32, 32, 4, 2))
    with pytest.raises(TypeError, match="model is a str"):
        moe_mx.convert("mistralai/Mixtral-8x7B-v0.1")


def test_what_cannot_be_converted_is_reported_with_its_reason():
    class HomeMadeExperts(nn.Module):
        pass

    model = nn.ModuleList([copy.deepcopy(model_of().get_submodule(EXPERTS[0])) for _ in range(4)] + [HomeMadeExperts()])
    model[1].to(torch.float8_e4m3fn)
    model[2].forward = MethodType(lambda self, *args: args[0], model[2])
    model[3].has_second_gate = True
    report = moe_mx.convert(model)
    assert list(report.converted) == ["0"]
    reasons = [
        "dtype torch.float8_e4m3fn",
        "forward has been replaced",
        "sets has_second_gate",
        "HomeMadeExperts is not",
    ]
    for (name, reason), expected in zip(report.skipped.items(), reasons, strict=True):
        assert expected in reason and f"skipped {name}: {reason}" in str(report)


def test_linears_converts_shared_experts_on_request():
    model = model_of("deepseek_v3")
    shared, x = model.model.layers[1].mlp.shared_experts, torch.randn(30, 64)
    before = shared(x)
    assert list(moe_mx.convert(model).converted) == [EXPERTS[1]]
    assert torch.equal(shared(x), before)
    report = moe_mx.convert(model, moe_mx.Config(scales="shared"), linears="*.shared_experts.*")
    assert len(report.converted) == 4
    assert all(isinstance(layer, moe_mx.Linear) for layer in (shared.gate_proj, shared.up_proj, shared.down_proj))
    assert shared.up_proj.config.scales == "shared"
    assert_close(shared(x), before, 0.1)
    assert not torch.equal(shared(x), before)


def test_a_subclass_of_linear_keeps_its_behaviour():
    report = moe_mx.convert(model_of("llama4"), linears="*.feed_forward.*")
    assert list(report.skipped) == [f"model.layers.{layer}.feed_forward.router" for layer in (0, 1)]
    assert all("Llama4Router is a subclass of Linear" in reason for reason in report.skipped.values())


def test_unconvert_leaves_layers_that_were_built_in_mxfp8():
    model = nn.Sequential(moe_mx.Linear(8, 8), nn.Linear(8, 8))
    assert moe_mx.convert(model, linears="*").skipped == {"0": "it is a moe_mx.Linear already"}
    assert moe_mx.unconvert(model) == ["1"]
    assert [type(layer) for layer in model] == [moe_mx.Linear, nn.Linear]


@both_adapters
def test_device_hooks_stay_in_the_path(family):
    hooks = pytest.importorskip("accelerate.hooks")
    model, calls = model_of(family), []

    class Counter(hooks.ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            calls.append(module)
            return args, kwargs

    expected = copy.deepcopy(model)
    before = logits(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, Counter())
    for either in (model, expected):
        assert not moe_mx.convert(either, linears="*.q_proj").skipped
    assert torch.equal(logits(model), logits(expected))
    assert sum(type(module).__name__.endswith("Experts") for module in calls) == 2
    moe_mx.unconvert(model)
    assert torch.equal(logits(model), before)


def test_a_wrapped_forward_stays_in_the_path_or_is_reported():
    """Tensor and expert parallelism in transformers wrap the bound forward in a closure."""
    model, calls = model_of(), []
    for module in (model.get_submodule(EXPERTS[0]), model.lm_head):
        module.forward = lambda *args, inner=module.forward: calls.append(1) or inner(*args)
    report = moe_mx.convert(model, linears="lm_head")
    assert quantized_layers(model) == [True, True] and len(calls) == 2
    assert report.skipped == {"lm_head": "another library has replaced its forward"}


@pytest.mark.parametrize("name", ["model.layers.1.feed_forward.experts", "lm_head"])
def test_unconvert_refuses_to_strip_a_class_that_was_added_later(name):
    """`fully_shard` gives each module that it is called on a new subclass."""
    model = model_of("llama4")
    moe_mx.convert(model, linears="lm_head")
    module, expected = model.get_submodule(name), logits(model)
    module.__class__ = type("Sharded", (type(module),), {})
    with pytest.raises(ValueError, match="changed nothing: Sharded is a subclass"):
        moe_mx.unconvert(model)
    assert torch.equal(logits(model), expected)
    (reason,) = moe_mx.convert(model, linears="lm_head").skipped.values()
    assert reason.startswith("it stays as an earlier convert left it")
