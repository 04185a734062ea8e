"""What the release did to make `stored/`, and what the tests do again. It may use only the released API."""

import argparse
import contextlib
import importlib
import inspect
from unittest import mock

import torch

import moe_mx
from moe_mx.cli import main

COMMANDS = ("train", "finetune", "compare", "doctor", "bench")
# What the released docs name outside `moe_mx.__all__` and `moe_mx.parallel.__all__`.
NAMED = {
    "moe_mx.parallel.checkpoint": ("save", "load", "exists", "read_extra", "export", "CheckpointError"),
    "moe_mx.baseline": ("bf16_experts", "Bf16Experts"),
}


def public_names():
    modules = {name: importlib.import_module(name).__all__ for name in ("moe_mx", "moe_mx.parallel")} | NAMED
    for module, names in modules.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            yield f"{module}:{name}"
            if inspect.isclass(value):
                yield from (f"{module}:{name}.{member}" for member in vars(value) if not member.startswith("_"))


def arguments_of(value):
    """[name, kind, the default's repr or None] of each argument."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return []
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def flags_of(command):
    """Each flag's choices, or []."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([command])
        actions = parse.call_args.args[0]._actions[-1].choices[command]._actions
    return {flag: list(action.choices or ()) for action in actions for flag in action.option_strings}


def sample(*shape):
    """The same values with any version of torch."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square().sin().float().view(shape)


def run_module(module, routed=False):
    """The output, and the gradients of the input and of every parameter, as one vector each."""
    x = sample(2, 24, 32).requires_grad_()
    if routed:
        weights, index = sample(48, 4).softmax(1).topk(2)
        y = module(x.flatten(0, 1), index, weights)
    else:
        y = module(x)
    y = y[0] if isinstance(y, tuple) else y
    dx, *gradients = torch.autograd.grad(y, (x, *module.parameters()), sample(*y.shape).flip(0))
    return {"y": y.detach(), "dx": dx, "dw": torch.cat([gradient.flatten() for gradient in gradients])}


def run_model(model):
    with torch.no_grad():
        return {"logits": model(torch.arange(24)[None], use_cache=False).logits}


@torch.no_grad()
def run_forward(module, name):
    if name.endswith("model"):
        return run_model(module)["logits"]
    weights, index = sample(48, 4).softmax(1).topk(2)
    return module(sample(48, 32), *((index, weights) if name.endswith("experts") else ()))


def trainable():
    model = moe_mx.MoE(32, 16, 4, 2, balance="bias")
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def take_step(model, optimizer):
    model(sample(48, 32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    model.update_balance()


def train(stored, out, *more):
    fixed = "--preset", stored / "preset.toml", "--data", stored / "text.txt", "--device", "cpu", "--out", out
    return main(["train", *map(str, (*fixed, *more))])
