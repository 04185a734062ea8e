import pytest
import torch

from moe_mx import Config
from moe_mx.config import encode, resolve
from moe_mx.functional.mlp import passes
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Tokens
from moe_mx.parallel.exchange import wire
from scripts.experiments.wire_error import SPREADS, sample, wgrad_errors
from tests.helpers import assert_close, devices, layer_problem, scale_modes


@devices
@scale_modes
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_the_wire_changes_nothing_in_forward(device, scales, rounding):
    layer, _, index, weights, _ = layer_problem(300, 160, 64, 4, 2, device)
    x = sample(300, 160, 2.0).to(device)
    s = resolve(encode(Config(scales=scales, rounding=rounding)), x.device)
    up, down = layer.mlp()[:2]
    rest = (
        passes.Rows.of(ops.route(index, 4, s.backend), weights, len(x), None, s),
        up,
        down,
        layer.activation,
        x.dtype,
        s,
    )
    with torch.no_grad():
        direct, sent = (passes.forward(tokens, *rest)[1] for tokens in (Tokens(x), wire.encode(x, s, x.dtype)))
    assert_close(sent, direct, 1e-3)


@scale_modes
@pytest.mark.parametrize("spread", SPREADS.values())
def test_the_wire_adds_next_to_no_error_to_wgrad(scales, spread):
    x, dy = sample(1024, 256, spread), sample(1024, 256, spread)
    direct, sent = (wgrad_errors(x, dy, Config(scales=scales), quantized)[0] for quantized in (False, True))
    assert 0.02 < direct < 0.06 and sent == pytest.approx(direct, rel=0.01)
