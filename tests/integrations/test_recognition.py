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
from moe_mx import Activation
from moe_mx.integrations import recognition
from moe_mx.integrations.transformers.recognition import recognise
from tests.helpers import assert_close, assert_same

transformers = pytest.importorskip("transformers")
from transformers.activations import ACT2FN  # noqa: E402

import moe_mx.integrations.transformers  # noqa: E402
from tests.integrations.families import MOST_ERROR, tiny_model  # noqa: E402
from tests.integrations.models import ops_run  # noqa: E402


@pytest.fixture(autouse=True)
def unchecked():
    recognition._search_once.cache_clear()
    torch.compiler.reset()


def gated(act_fn):
    class Gate(nn.Module):
        def forward(self, h):
            gate, up = h.chunk(2, -1)
            return self.act_fn(gate) * up

    gate = Gate()
    gate.act_fn = act_fn
    return gate


@pytest.mark.parametrize(
    ("act_fn", "function", "alpha"),
    [
        (ACT2FN["silu"], "silu", 1),
        (nn.SiLU(inplace=True), "silu", 1),
        (ACT2FN["gelu"], "gelu", 1),
        (ACT2FN["gelu_python"], "gelu", 1),
        (F.gelu, "gelu", 1),
        (ACT2FN["gelu_pytorch_tanh"], "gelu_tanh", 1),
        (ACT2FN["gelu_new"], "gelu_tanh", 1),
        (ACT2FN["gelu_fast"], "gelu_tanh", 1),
        (functools.partial(F.gelu, approximate="tanh"), "gelu_tanh", 1),
        (ACT2FN["quick_gelu"], "silu", 1.702),
        (ACT2FN["relu"], "relu", 1),
        (ACT2FN["relu2"], "relu2", 1),
        (lambda x: x * x.float().sigmoid(), "silu", 1),
    ],
)
def test_a_function_is_known_by_its_values(act_fn, function, alpha):
    assert recognise(act_fn, gated=False) == Activation(function, gated=False, alpha=alpha)
    if not getattr(act_fn, "inplace", False):  # which torch refuses on a chunk
        assert recognise(gated(act_fn), gated=True) == Activation(function, alpha=alpha)


class SiLU(nn.SiLU):
    def forward(self, x):
        return F.silu(x).clamp(max=1e6)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class Indirect(nn.Module):
    scale = 2.0

    def forward(self, x):
        return F.silu(x) * getattr(self, "scale", 1.0)


def hooked():
    module = nn.SiLU()
    module.register_forward_hook(lambda _, args, y: 2 * y)
    return module


def closure(scale=1.0):
    return lambda x: F.silu(x) * scale


@pytest.mark.parametrize(
    ("act_fn", "reason"),
    [
        (SiLU(), "matches no"),
        (ACT2FN["gelu_10"], "matches no"),
        (ACT2FN["mish"], "matches no"),
        (nn.LeakyReLU(1e-4), "matches no"),
        (lambda x: 1.0001 * F.silu(x), "matches no"),
        (lambda x: x * torch.sigmoid(x).detach(), "matches no"),
        (lambda x: F.silu(x).flip(-1), "matches no"),
        (Learned(), "beta is a Parameter"),
        (Indirect(), "reads scale indirectly"),
        (hooked(), "act_fn is a module with hooks"),
        (closure(), "act_fn is a closure"),
        (lambda x: x.view(7, -1), "raises RuntimeError"),
    ],
)
def test_a_near_miss_is_not_fused_and_the_reason_is_given(act_fn, reason):
    assert reason in recognise(gated(act_fn), gated=True)


def experts_of(family):
    return next(module for module in tiny_model(family, num_hidden_layers=4).modules() if hasattr(module, "has_gate"))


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
