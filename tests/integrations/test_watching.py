"""A forward that is replaced after `convert` raises, and one that is only wrapped does not."""

import copy
import functools
import pickle
from types import MethodType

import pytest
import torch
from torch import nn

import moe_mx

pytest.importorskip("transformers")
from tests.integrations.models import EXPERTS, logits, model_of

REPLACED = "has replaced the forward of a module that moe_mx converted"


def converted(model, **options):
    moe_mx.convert(model, **options)
    return model


def foreign(self, hidden, *_):
    return hidden


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", EXPERTS[1]),
        ("llama4", "model.layers.0.feed_forward"),
        ("llama4", "model.layers.0.feed_forward.experts"),
        ("mixtral", "model.layers.1.self_attn.o_proj"),
    ],
)
@pytest.mark.parametrize("how", ["method", "partial", "class"])
def test_a_replaced_forward_raises_at_the_next_call(family, name, how, monkeypatch):
    model = pickle.loads(pickle.dumps(copy.deepcopy(converted(model_of(family), linears="*.o_proj"))))
    logits(model)
    module = model.get_submodule(name)
    if how == "class":
        monkeypatch.setattr(type(module), "forward", foreign)
    else:
        module.forward = MethodType(foreign, module) if how == "method" else functools.partial(foreign, module)
    with pytest.raises(RuntimeError, match=f"{REPLACED}.*swiglu=False"):
        logits(model)


def by_closure(module):
    earlier = module.forward
    module.forward = lambda *inputs: earlier(*inputs)


def by_attribute(module):
    module.kept_forward = module.forward
    module.forward = MethodType(lambda self, *inputs: self.kept_forward(*inputs), module)


def by_subclass(module):
    class Wrapper(type(module)):
        def forward(self, *inputs):
            return super().forward(*inputs)

    module.__class__ = Wrapper


def by_accelerate(module):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(module, hooks.ModelHook())


def by_compiling(module):
    module.forward = torch.compile(module.forward, backend="eager")


@pytest.mark.parametrize("wrap", [by_closure, by_attribute, by_subclass, by_accelerate, by_compiling])
def test_a_wrapped_forward_runs(wrap):
    model = converted(model_of(), linears="*.o_proj")
    expected = logits(model)
    for name in (EXPERTS[0], "model.layers.0.self_attn.o_proj"):
        wrap(model.get_submodule(name))
    assert torch.equal(logits(model), expected)


def test_a_compiled_model_is_one_graph_and_notices_too():
    model, x = converted(nn.Sequential(nn.Linear(32, 32)), linears="*"), torch.randn(4, 32)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    model[0].forward = MethodType(foreign, model[0])
    with pytest.raises(RuntimeError, match=REPLACED):
        torch.compile(model, backend="eager")(x)


def test_unconvert_stops_the_watching():
    model = converted(converted(model_of()))
    assert len(model.get_submodule(EXPERTS[0])._forward_pre_hooks) == 1
    moe_mx.unconvert(model)
    assert not any(module._forward_pre_hooks for module in model.modules())
