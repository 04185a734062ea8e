"""A step of LoRA on quantized experts is replayed from a launch plan."""

import pytest
import torch

import moe_mx
from moe_mx.formats.codes import Codes
from moe_mx.formats.weight import LowRank, Weight
from moe_mx.functional.mlp import MLP, expert_mlp
from tests.helpers import layer_problem
from tests.kernels.cuda.test_plans import SHARED, fake  # noqa: F401


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
@pytest.mark.parametrize("tokens", [40, 512])
def test_a_later_step_dispatches_nothing_and_launches_the_same(fake, monkeypatch, format, tokens):  # noqa: F811
    _, x, index, weights, dy = layer_problem(tokens, 256, 128, 4, 2, "cpu")
    both, leaves = [], [x.requires_grad_(), weights.requires_grad_()]
    for out, width in ((256, 256), (256, 128)):
        codes, scales, _ = Codes.empty((4, out, width), format, x.device)
        a, b = (x.new_ones(4, 16, size).requires_grad_() for size in (width, out))
        both.append(Weight(None, codes=codes, scales=scales, format=format, low_rank=LowRank(a, b.mT)))
        leaves += a, b

    def launches():
        fake.launches.clear()
        torch.autograd.grad(expert_mlp(x, index, weights, MLP(*both, config=SHARED)), leaves, dy, retain_graph=True)
        return [constants for constants, _ in fake.launches]

    first, _ = launches(), launches()
    monkeypatch.setattr(moe_mx.kernels.ops, "dispatch", None)
    assert launches() == first and len(first) > 20
