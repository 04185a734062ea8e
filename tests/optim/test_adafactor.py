"""`TileAdafactor` on one rank, against a float64 oracle."""

import copy
import gc
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx import TileAdafactor
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.kernels import ops
from moe_mx.kernels.triton.runtime import INTERPRETED
from tests.helpers import CASES, assert_close, assert_same, devices, gpu
from tests.optim import oracle

KINDS = "float32", "bfloat16", "codes", "codes under float scales"
kinds = pytest.mark.parametrize("kind", KINDS)
# The distance between two stored values, at most, as a share of the value.
SPACING = {"float32": 2.0**-23, "bfloat16": 2.0**-7, "codes": 2.0**-11, "codes under float scales": 2.0**-11}
backends = pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "triton" if INTERPRETED else "torch"), gpu("cuda", "torch"), gpu("cuda", "triton"), gpu("cuda", "auto")],
)


@pytest.fixture
def forced(backend, monkeypatch):
    update = ops.update_tiles
    monkeypatch.setattr(ops, "update_tiles", lambda *args: update(*args[:-1], backend))


def parameter(kind, w):
    if not kind.startswith("codes"):
        return nn.Parameter(w.to(getattr(torch, kind), copy=True))
    made = TrainableCodes.of(w.bfloat16())
    if kind != "codes":
        made.scales = made.scales.view(torch.float8_e8m0fnu).float() * (0.6 + torch.rand_like(made.scales.float()))
    return nn.Parameter(made)


def values(p):
    return oracle.values(*p.parts) if isinstance(p, TrainableCodes) else p.detach().cpu().double()


def uneven(shape, device):
    """Rows and columns of very different sizes."""
    spread = [torch.randn(size).exp() for size in ((*shape[:2], 1), (shape[0], 1, shape[2]))]
    return (torch.randn(shape) * spread[0] * spread[1]).to(device)


def step(optimizer, p, grad):
    p.grad = grad.to(p.dtype)
    optimizer.step()
    return p.grad


@backends
@settings(max_examples=CASES // 2 if INTERPRETED else CASES)
@given(
    kind=st.sampled_from(KINDS),
    shape=st.tuples(st.integers(1, 2), *[st.sampled_from([16, 37, 128, 136, 256])] * 2),
    size=st.sampled_from([1e-12, 0.02, 3e4]),
    gradients=st.sampled_from([1e-9, 1.0, 1e9]),
    rate=st.sampled_from([0.01, 0.3, 20.0]),
    decay=st.sampled_from([0.0, 0.1]),
    beta=st.sampled_from([0.0, 0.9, 0.999]),
)
def test_each_step_is_the_oracle_s_within_one_rounding(
    device, backend, forced, kind, shape, size, gradients, rate, decay, beta
):
    torch.manual_seed(sum(shape))
    p, lr, decay = parameter(kind, size * torch.randn(shape, device=device)), rate * size, decay / (rate * size)
    optimizer, right = TileAdafactor([p], lr, weight_decay=decay, beta=beta), oracle.Adafactor(values(p), beta)
    for factor in (1.0, 0.2, 5.0):  # the last is clipped
        before = values(p)
        right.weights = before.clone()
        right.step(step(optimizer, p, factor * gradients * uneven(shape, device)), lr, decay)
        least = 2.0**-14 * right.weights.abs().max() if kind.startswith("codes") else 0.0
        allowed = SPACING[kind] * (right.weights.abs() + least) + 3e-4 * ((right.weights - before).abs() + 0.01 * lr)
        assert ((values(p) - right.weights).abs() <= allowed).all()
    if kind.startswith("codes"):
        assert 0x76 <= (p.codes % 128).max() <= 0x7E  # the scale follows the tile


@backends
@pytest.mark.parametrize("beta", [0.97, 0.9999, 1 - 1e-9])
def test_the_first_step_is_unbiased_however_near_to_one_the_betas_are(device, backend, forced, beta):
    p = nn.Parameter(torch.zeros(128, 128, device=device))
    step(TileAdafactor([p], 0.5, momentum=beta, beta=beta), p, torch.full_like(p, 3.0))
    assert (p + 0.5).abs().max() < 2e-5


@backends
@settings(max_examples=CASES // 2 if INTERPRETED else CASES)
@given(
    kind=st.sampled_from(KINDS[:2]),
    shape=st.tuples(st.just(1), *[st.sampled_from([1, 37, 128, 136])] * 2),
    gradients=st.sampled_from([1e-9, 1.0, 1e9]),
    momentum=st.sampled_from([0.3, 0.9, 0.99]),
)
def test_a_matrix_steps_with_the_oracle_s_momentum(device, backend, forced, kind, shape, gradients, momentum):
    torch.manual_seed(sum(shape))
    p, lr = parameter(kind, torch.randn(shape[1:], device=device)), 0.3
    optimizer = TileAdafactor([p], lr, weight_decay=0.1, momentum=momentum)
    right, velocity = oracle.Adafactor(values(p)[None], momentum=momentum), optimizer.state[p]["velocity"]
    for factor in (1.0, 0.2, 5.0):
        right.weights, right.velocity = values(p)[None].clone(), values(velocity)[None].clone()
        right.step(step(optimizer, p, factor * gradients * uneven(shape, device)[0]), lr, 0.1)
        for ours, theirs, unit in ((p, right.weights[0], lr), (velocity, right.velocity[0], 1 - momentum)):
            assert ((values(ours) - theirs).abs() <= SPACING[kind] * theirs.abs() + 3e-4 * unit).all()


@backends
def test_a_velocity_in_bfloat16_follows_changes_below_its_last_bit(device, backend, forced):
    p, steps = parameter("bfloat16", torch.zeros(128, 128, device=device)), 20
    optimizer = TileAdafactor([p], 1e-3, momentum=0.9999)
    velocity = optimizer.state[p]["velocity"].fill_(0.75)
    for _ in range(steps):
        step(optimizer, p, torch.ones_like(p))
    assert values(velocity).mean() - 0.75 == pytest.approx(0.25 * (1 - 0.9999**steps), rel=0.15)


def test_only_stacks_of_matrices_go_without_momentum():
    shapes = (), (5,), (20, 30), (4, 4, 3, 3), (2, 16, 16)
    parameters = [nn.Parameter(torch.ones(shape)) for shape in shapes] + [parameter("codes", torch.ones(2, 8, 8))]
    for momentum, expected in ((0.9, [True] * 4 + [False] * 2), (0.0, [False] * 6)):
        optimizer = TileAdafactor(parameters, 0.1, momentum=momentum)
        assert ["velocity" in optimizer.state[p] for p in parameters] == expected


@devices
def test_the_state_follows_a_model_that_is_cast_and_moved_and_momentum_may_begin_later(device):
    model = nn.Linear(16, 24, bias=False)
    optimizer, p = TileAdafactor(model.parameters(), 0.25, momentum=0.0), model.weight
    right = oracle.Adafactor(values(p)[None])
    for momentum, cast in ((0.0, False), (0.9, False), (0.9, True)):
        model.to(device, torch.bfloat16 if cast else torch.float32)
        optimizer.param_groups[0]["momentum"] = right.momentum = momentum
        right.velocity *= "velocity" in optimizer.state[p]
        right.step(step(optimizer, p, torch.randn_like(p)), 0.25)
    assert_close(values(p), right.weights[0], 0.01)
    assert_close(values(optimizer.state[p]["velocity"]), right.velocity[0], 0.01)


@backends
@kinds
def test_hundreds_of_steps_below_the_last_bit_add_up_without_bias(device, backend, forced, kind):
    shape, steps = (1, 128, 128), 20 if INTERPRETED else 300
    p, grad = parameter(kind, 1.1 + 0.3 * torch.rand(shape, device=device)), torch.randn(shape, device=device).sign()
    before, lr = values(p), SPACING[kind] / 8
    optimizer = TileAdafactor([p], lr)
    for _ in range(steps):
        step(optimizer, p, grad)
    moved = (before - values(p)) / (lr * steps)
    error = moved - grad.cpu()
    noise = 4 / math.sqrt(steps)  # each step moves a whole place with a chance of an eighth, or of half that
    assert error.std() < noise
    assert abs(error.mean()) < 4 * noise / 128 and abs((error * grad.cpu()).mean()) < 4 * noise / 128
    assert max(error.mean(dim).std() for dim in (1, 2)) < 1.3 * error.std() / math.sqrt(128)  # no line shares its noise


@backends
@kinds
def test_tiles_without_a_finite_gradient_rest_and_the_bad_ones_are_counted(device, backend, forced, kind):
    p = parameter(kind, torch.randn(4, 128, 136, device=device))
    optimizer = TileAdafactor([p], 0.1, weight_decay=0.1)
    step(optimizer, p, torch.randn_like(p))
    grad, before, state = torch.randn_like(p), values(p), copy.deepcopy(optimizer.state[p])
    grad[0], grad[1, 5, 5], grad[1, 0, 130], grad[2] = 0.0, torch.nan, -torch.inf, 1e30
    step(optimizer, p, grad)
    assert torch.equal(values(p)[:3], before[:3]) and (values(p)[3] != before[3]).float().mean() > 0.9
    assert_same([x[:3] for x in optimizer.state[p].values()], [x[:3] for x in state.values()])
    assert optimizer.skipped_tiles() == 4


@backends
def test_a_tile_without_a_finite_gradient_keeps_its_velocity(device, backend, forced):
    p = parameter("bfloat16", torch.randn(384, 8, device=device))
    optimizer = TileAdafactor([p], 0.1)
    step(optimizer, p, torch.randn_like(p))
    grad, before = torch.randn_like(p), [values(x) for x in (p, optimizer.state[p]["velocity"])]
    grad[:128], grad[130, 0] = 0.0, torch.nan
    step(optimizer, p, grad)
    for old, new in zip(before, map(values, (p, optimizer.state[p]["velocity"])), strict=True):
        assert torch.equal(new[:256], old[:256]) and (new[256:] != old[256:]).float().mean() > 0.8


@devices
@pytest.mark.parametrize(
    ("shape", "matrices"),
    [
        ((), (1, 1, 1)),
        ((300,), (1, 1, 300)),
        ((130, 3), (1, 130, 3)),
        ((5, 4, 3, 3), (1, 5, 36)),
        ((2, 2, 16, 20), (4, 16, 20)),
    ],
)
def test_it_takes_any_shape_and_layout(device, shape, matrices):
    p = nn.Parameter(torch.randn(shape[::-1], device=device).permute(tuple(range(len(shape)))[::-1]))
    empty, frozen = nn.Parameter(torch.ones(0, 3, device=device)), nn.Parameter(torch.ones(2).byte(), False)
    optimizer = TileAdafactor([p, empty, frozen], 0.1)
    right = oracle.Adafactor(p.reshape(matrices), momentum=0.9 * (matrices[0] == 1))
    empty.grad = torch.ones_like(empty)
    for _ in range(3):
        right.step(step(optimizer, p, torch.randn_like(p)), 0.1)
    assert_close(values(p).reshape(matrices), right.weights, 1e-5)


@pytest.mark.parametrize(("momentum", "shrinking"), [(0.0, 1), (0.9, 0)])
def test_its_rates_are_those_of_adamw(momentum, shrinking):
    """A vector's moments are not factored, and a gradient that shrinks is not clipped."""
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 100)) for _ in range(2))
    optimizers = (
        TileAdafactor([ours], 0.01, weight_decay=0.5, momentum=momentum),
        torch.optim.AdamW([theirs], 0.01, (momentum, 0.95), 0, 0.5),
    )
    grad = torch.randn(100)
    for count in range(1, 6):
        for optimizer, p in zip(optimizers, (ours, theirs), strict=True):
            step(optimizer, p, grad / count**shrinking)
    assert_close(ours - torch.linspace(-1, 1, 100), theirs - torch.linspace(-1, 1, 100), 1e-4)


class Model(nn.Module):
    """Its experts are used twice."""

    def __init__(self, device="cpu", dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.LayerNorm(64, device=device, dtype=dtype)
        self.moe = moe_mx.MoE(64, 48, 4, 2, device=device, dtype=dtype)
        moe_mx.quantize_experts(self, trainable=True)

    def forward(self, x, reentrant=False):
        for _ in range(2):
            x = x + checkpoint(lambda x: self.moe(self.norm(x)), x, use_reentrant=reentrant)
        return x.float().square().mean()


def batch(model, number=0):
    x = torch.randn(40 + number, 64, generator=torch.Generator().manual_seed(number))
    return x.to(model.norm.weight).requires_grad_()


def run_of(model, **options):
    experts = list(model.moe.experts.parameters())
    others = [p for p in model.parameters() if all(p is not each for each in experts)]
    groups = [{"params": experts, "weight_decay": 0.1}, {"params": others, "lr": 1e-3}]
    optimizer = TileAdafactor(groups, 3e-3, **options)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def train(model, optimizer, scheduler, numbers):
    for number in numbers:
        model(batch(model, number)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


@devices
def test_stepping_in_backward_gives_the_same_bits_and_keeps_no_gradient(device):
    expected, run = train(*run_of(Model(device)), range(3)), run_of(Model(device), in_backward=True)
    model = run[0].to(device)  # as trainers do, after the optimizer is made
    before = model(batch(model))
    model(batch(model)).backward()
    assert all(p.grad is None for p in model.parameters()) and model(batch(model)) < before
    run[1].step(), run[2].step()
    assert_same(train(*run, range(1, 3)), expected)


@devices
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_resumed_run_and_a_copied_one_equal_the_whole_one_to_the_bit(device, in_backward):
    expected, first = train(*run_of(Model(device)), range(4)), run_of(Model(device))
    train(*first, range(2))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first], file)
    resumed = run_of(Model(device), in_backward=in_backward)
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True), strict=True):
        part.load_state_dict(state)
    assert all(group["in_backward"] is in_backward for group in resumed[1].param_groups)
    copied = copy.deepcopy(resumed)
    assert_same(train(*resumed, range(2, 4)), expected)
    assert_same(train(*copied, range(2, 4)), expected)


@devices
def test_weights_that_are_cut_from_one_tensor_step_in_backward(device):
    """As transformers loads those that a file joins."""
    joined, x, results = torch.randn(3, 32, 32, device=device), torch.randn(5, 32, device=device), []
    for in_backward in (False, True):
        weights = [nn.Parameter(w) for w in joined.clone()]
        optimizer = TileAdafactor(weights, 1e-2, in_backward=in_backward)
        first, stale = (torch.linalg.multi_dot([x, *weights]).square().sum() for _ in range(2))
        first.backward()
        optimizer.step()
        results.append([w.detach().clone() for w in weights])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
    assert_same(*results)
    assert not torch.equal(results[1][0], joined[0])


def test_what_stepping_in_backward_would_get_wrong_raises():
    model, optimizer, _ = run_of(Model(), in_backward=True)
    model(batch(model)).backward()
    with pytest.raises(RuntimeError, match=r"second gradient before step.*in_backward=False"):
        model(batch(model)).backward()
    with pytest.raises(RuntimeError, match="set after in_backward=True"):
        optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match=r"reentrant checkpointing, pass in_backward=False"):
        model(batch(model), reentrant=True).backward()

    model, optimizer, _ = run_of(Model(), in_backward=True)
    first, second = (model.moe(batch(model, number)).sum() for number in range(2))
    first.backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()

    model, optimizer, _ = run_of(Model(dtype=torch.float32), in_backward=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(batch(model))).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler.*in_backward=False"):
        scaler.step(optimizer)


def test_a_group_that_no_longer_steps_in_backward_accumulates():
    runs = run_of(Model()), run_of(Model(), in_backward=True)
    for model, optimizer, _ in runs:
        for group in optimizer.param_groups:
            group["in_backward"] = False
        model(batch(model, 1)).backward()
    assert_same(*(train(*run, [0]) for run in runs))


def test_an_optimizer_that_is_gone_steps_no_more():
    model, first, _ = run_of(Model(), in_backward=True)
    second = TileAdafactor(model.parameters(), 0.1, in_backward=True)
    with pytest.raises(RuntimeError, match="another optimizer"):
        model(batch(model)).backward()
    del first, second, _
    gc.collect()
    model(batch(model)).backward()
    assert all(p.grad is not None for p in model.parameters())


@devices
@pytest.mark.parametrize("unscaled_first", [False, True])
def test_grad_scaler_unscales_and_skips(device, unscaled_first):
    expected, (model, optimizer, _) = Model(device, torch.float32), run_of(Model(device, torch.float32))
    scaler = torch.amp.GradScaler(device, 1024.0)
    for spoilt in (False, True, False):
        scaler.scale(model(batch(model))).backward()
        if spoilt:
            model.norm.bias.grad[0] = torch.inf
        if unscaled_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    plain = run_of(expected)[1]
    for _ in range(2):
        expected(batch(expected)).backward()
        plain.step(), plain.zero_grad()
    assert scaler.get_scale() == 512 and optimizer.skipped_tiles() > 0
    assert_same(model.state_dict().values(), expected.state_dict().values())


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_does_not_wait_for_the_gpu(in_backward):
    model, optimizer, scheduler = run_of(Model("cuda"), in_backward=in_backward)
    train(model, optimizer, scheduler, [0, 0])
    x = batch(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).backward()
        optimizer.step()
        count = optimizer.skipped_tiles()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert count == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1.0}, "lr is -1.0"),
        ({"lr": "1e-3"}, "lr is '1e-3'"),
        ({"weight_decay": math.nan}, "weight_decay is nan"),
        ({"momentum": 1.0}, "momentum is 1.0"),
        ({"beta": 1.0}, "beta is 1.0"),
        ({"in_backward": "yes"}, "in_backward is 'yes'"),
        ({"params": [nn.Parameter(torch.ones(2).half())]}, "has dtype torch.float16"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TileAdafactor(**{"params": [nn.Parameter(torch.ones(2))], "lr": 0.1} | options)


def test_another_state_is_refused_and_changes_nothing():
    p = nn.Parameter(torch.ones(2))
    optimizer, other = TileAdafactor([p], 0.1), TileAdafactor([nn.Parameter(torch.ones(200))], 0.5)
    with pytest.raises(ValueError, match="must be a TileAdafactor's of version 1"):
        optimizer.load_state_dict(torch.optim.AdamW([p]).state_dict())
    with pytest.raises(ValueError, match=r"moments of parameter 0 is torch.float32 \[512\]"):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.1
