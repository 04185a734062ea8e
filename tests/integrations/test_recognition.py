"""An activation is fused only if it equals the model's own function, now."""

import copy
import functools
import pickle
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_mx
from tests.helpers import assert_close, assert_same

transformers = pytest.importorskip("transformers")
from transformers.activations import ACT2FN  # noqa: E402

from moe_mx.integrations.transformers import recognition  # noqa: E402
from tests.integrations.families import MOST_ERROR, tiny_model  # noqa: E402
from tests.integrations.models import ops_run  # noqa: E402


@pytest.fixture(autouse=True)
def unchecked():
    recognition._search_once.cache_clear()
    torch.compiler.reset()


def experts_of(family):
    return next(module for module in tiny_model(family, num_hidden_layers=4).modules() if hasattr(module, "has_gate"))


def hooked():
    module = nn.SiLU()
    module.register_forward_hook(lambda _, args, y: 2 * y)
    return module


class SiLU(nn.SiLU):
    def forward(self, x):
        return F.silu(x).clamp(max=1e6)


def test_a_known_function_is_fused_as_one_with_its_values_and_no_other_is():
    names = "silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "quick_gelu", "relu", "relu2"
    known = *(ACT2FN[name] for name in names), F.silu, F.gelu, F.relu, functools.partial(F.gelu, approximate="tanh")
    experts, h = experts_of("mixtral"), 4 * torch.randn(64, 64, dtype=torch.float64)
    for act_fn in (*known, SiLU(), ACT2FN["gelu_10"], ACT2FN["mish"], hooked(), lambda x: F.silu(x)):
        del experts.act_fn
        experts.act_fn = act_fn
        for experts.has_gate in (True, False):
            if act_fn in known:
                expected = (experts._apply_gate if experts.has_gate else act_fn)(h)
                assert_close(recognition.recognise(experts)(h), expected, 1e-7)
            else:
                assert recognition.recognise(experts) is None


SCALE = 1.0


def scaled_gate(self, h):
    gate, up = h.chunk(2, -1)
    return SCALE * F.silu(gate) * up


@pytest.mark.parametrize("reader", ["act_fn", "_apply_gate"])
def test_a_change_to_a_global_is_followed(reader, monkeypatch):
    experts = experts_of("mixtral")
    if reader == "act_fn":
        del experts.act_fn
        experts.act_fn = lambda x: SCALE * F.silu(x)
    else:
        experts._apply_gate = MethodType(scaled_gate, experts)
    moe_mx.convert(experts)
    before = run(experts)[0]
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    assert_close(run(experts)[0], 4 * before, 1e-5)


def run(experts, forward=None):
    generator = torch.Generator().manual_seed(1)
    x, dy = 3 * torch.randn(2, 100, 64, generator=generator)
    weights, index = torch.rand(100, 4, generator=generator).topk(2)
    y = (experts if forward is None else forward)(x.requires_grad_(), index, weights)
    return y.detach(), *torch.autograd.grad(y, (x, *experts.parameters()), dy)


def softer_gate(self, h):
    gate, up = h.chunk(2, -1)
    return torch.tanh(gate) * up


CHANGES = {
    "limit": ("gpt_oss", True, lambda experts: setattr(experts, "limit", 1.5)),
    "act_fn": ("mixtral", True, lambda experts: setattr(experts, "act_fn", ACT2FN["relu2"])),
    "act_fn's state": ("gemma4", False, lambda experts: setattr(experts.act_fn, "act", torch.tanh)),
    "_apply_gate": (
        "gpt_oss",
        False,
        lambda experts: setattr(experts, "_apply_gate", MethodType(softer_gate, experts)),
    ),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("what", CHANGES)
def test_a_later_change_is_followed(what, compiled):
    family, still_fused, change = CHANGES[what]
    eager = experts_of(family)
    experts = copy.deepcopy(eager)
    experts.config._experts_implementation = "moe_mx"  # by name, so that the first check is made while compiling
    forward = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts
    before = []
    assert "activate_backward" in ops_run(lambda: before.extend(run(experts, forward)))
    change(eager)
    change(experts)
    assert ("activate_backward" in ops_run(lambda: run(experts, forward))) == still_fused
    expected = run(eager)
    assert_close(run(experts, forward)[0], expected[0], MOST_ERROR)
    assert (before[0] - expected[0]).norm() > 0.3 * expected[0].norm()


def test_the_report_says_why_a_module_is_unfused():
    model = tiny_model("mixtral", num_hidden_layers=3)
    model.model.layers[1].mlp.experts.act_fn = ACT2FN["mish"]
    report = moe_mx.convert(model, filter=lambda name, _: moe_mx.Config(wgrad="high") if ".2." in name else True)
    plain, mish, high = report.converted.values()
    assert plain == "fused SwiGLU experts"
    assert mish.startswith("unfused") and "matches no moe_mx.Activation" in mish
    assert high.startswith("unfused") and "wgrad" in high.partition("Config(")[0]


def test_a_model_on_the_meta_device_is_fused():
    with torch.device("meta"):
        config = transformers.GptOssConfig(num_hidden_layers=1)
        report = moe_mx.convert(transformers.GptOssForCausalLM(config))
    assert list(report.converted.values()) == ["fused gpt_oss experts with biases"]


def test_the_check_runs_once_for_all_layers_and_copies_and_disturbs_no_checkpoint():
    experts = experts_of("deepseek_v4")
    moe_mx.convert(experts)
    expected = run(experts)
    recognition._search_once.cache_clear()
    assert_same(run(experts, functools.partial(checkpoint, experts, use_reentrant=False)), expected)
    assert_same(run(pickle.loads(pickle.dumps(experts))), expected)
    assert recognition._search_once.cache_info().misses == 1
