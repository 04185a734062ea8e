"""What `MoE` chooses, its losses and its load, against transformers' routers and plain formulas."""

import copy
import functools
import importlib

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moe_mx
from tests.helpers import assert_close, assert_same, devices, moe_problem, run_moe

DEEPSEEK = {"score": "sigmoid", "balance": "bias", "routed_scale": 2.5, "router_dtype": torch.float32}
# The name of each model's classes, its config's arguments, and ours as docs/moe.md gives them.
MODELS = {
    "deepseek_v3": ("DeepseekV3", {"n_group": 4, "topk_group": 2}, DEEPSEEK | {"groups": 4, "top_groups": 2}),
    "glm4_moe": ("Glm4Moe", {"routed_scaling_factor": 2.5}, DEEPSEEK),
    "qwen3_moe": ("Qwen3Moe", {"norm_topk_prob": True}, {}),
    "olmoe": ("Olmoe", {}, {"normalize": False}),
    "mixtral": ("Mixtral", {}, {}),
    "gpt_oss": ("GptOss", {}, {"router_bias": True}),
}
LOSSES = {"balance": "loss", "balance_rate": 0.5, "sequence_loss_rate": 0.25, "z_loss_rate": 0.125}


def gates(index, weights, experts):
    return weights.new_zeros(len(index), experts).scatter(1, index, weights)


@pytest.mark.parametrize("model", MODELS)
def test_routes_like_the_model_in_transformers(model):
    transformers = pytest.importorskip("transformers")
    name, arguments, options = MODELS[model]
    config = getattr(transformers, f"{name}Config")(hidden_size=32, num_attention_heads=2, **arguments)
    config.num_local_experts = config.num_experts = 16
    config.num_experts_per_tok = 4
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    theirs = getattr(module, name + ("TopkRouter" if "score" in options else "TopKRouter"))(config)
    ours = moe_mx.MoE(32, 8, 16, 4, **options).router
    state = {key: 0.2 * torch.randn_like(value) for key, value in theirs.state_dict().items()}
    theirs.load_state_dict(state)
    names = {"weight": "weight", "bias": "logit_bias", "e_score_correction_bias": "bias"}
    ours.load_state_dict({names[key]: value for key, value in state.items()})

    x = torch.randn(500, 32)
    with torch.no_grad():
        (index, weights, _), (_, their_weights, their_index) = ours(x), theirs(x)
    assert torch.equal(index.sort().values, their_index.sort().values)
    torch.testing.assert_close(gates(index, weights, 16), gates(their_index, their_weights, 16))


def plain_losses(layer, sequences, earlier=0):
    """Each loss of these unpadded sequences, as its paper writes it. `earlier` is the load of other micro-batches."""
    logits = [sequence @ layer.router.weight.T for sequence in sequences if len(sequence)]

    def switch(logits, earlier=0):
        scores = logits.softmax(1) if layer.router.score == "softmax" else logits.sigmoid()
        taken = (scores >= scores.topk(2).values[:, 1:]).sum(0) + earlier
        return 4 * (taken / taken.sum()) @ (scores / scores.sum(1, keepdim=True)).mean(0)

    return {
        "balance": switch(torch.cat(logits), earlier),
        "sequence": sum(map(switch, logits)) / len(logits),
        "z": torch.cat(logits).exp().sum(1).log().square().mean(),
    }


def weighted(losses):
    return 0.5 * losses["balance"] + 0.25 * losses["sequence"] + 0.125 * losses["z"]


def padded_batch(lengths, device="cpu"):
    x = torch.randn(len(lengths), max(lengths), 64, device=device, requires_grad=True)
    mask = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    return x, mask, [sequence[:length] for sequence, length in zip(x, lengths, strict=True)]


@devices
@pytest.mark.parametrize("lengths", [[20, 20, 20], [20, 0, 7]])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("balance", {"balance": "loss", "balance_rate": 0.5}),
        ("balance", {"balance": "loss", "balance_rate": 0.5, "score": "sigmoid"}),
        ("sequence", {"sequence_loss_rate": 0.5, "score": "sigmoid", "balance": "bias"}),
        ("z", {"z_loss_rate": 0.5}),
    ],
)
def test_each_loss_has_its_formulas_value_and_gradient(device, lengths, name, options):
    layer, *_ = moe_problem(1, device, dtype=torch.float32, **options)
    if layer.router.bias is not None:
        layer.router.bias[0] = 1  # which steers the choice, but not the sequence loss
    x, mask, sequences = padded_batch(lengths, device)
    y = layer(x, mask if 0 in lengths else None)
    expected, inputs = plain_losses(layer, sequences)[name], (x, layer.router.weight)
    assert list(layer.losses()) == [name]
    assert_close(layer.losses()[name], expected, 1e-5)
    gradients = torch.autograd.grad(y, inputs, torch.zeros_like(y)), torch.autograd.grad(0.5 * expected, inputs)
    for actual, wanted in zip(*gradients, strict=True):
        assert_close(actual, wanted, 1e-3)


def test_a_step_balances_the_micro_batches_so_far():
    layer, *_ = moe_problem(1, "cpu", dtype=torch.float32, balance_over="step", **LOSSES)
    for micro_batch in range(4):
        if micro_batch == 3:
            layer.update_balance()
        x = torch.randn(30, 64) + torch.randn(64)
        expected = plain_losses(layer, [x], layer.load())
        assert layer.load().sum() == 60 * (micro_batch % 3)
        *_, gradient = run_moe(layer, x, torch.zeros_like(x), lambda x: checkpoint(layer, x, use_reentrant=False))
        assert_close(layer.losses()["balance"], expected["balance"], 1e-5)
        assert_close(gradient, torch.autograd.grad(weighted(expected), layer.router.weight)[0], 1e-3)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


SELECTIVE = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.topk.default]
)
WAYS = {
    "eager": lambda layer: layer,
    "reentrant": lambda layer: lambda *inputs: checkpoint(layer, *inputs, use_reentrant=True),
    "non-reentrant": lambda layer: lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False),
    "selective": lambda layer: lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False, context_fn=SELECTIVE),
    "compiled": compiled,
    "compiled and selective": lambda layer: compiled(WAYS["selective"](layer)),
    "compiled and checkpointed": lambda layer: compiled(WAYS["non-reentrant"](layer)),
}


@pytest.mark.parametrize("way", [*WAYS, "compiled with the loss"])
def test_added_losses_follow_accumulation_and_a_scaler(way):
    layer, *_ = moe_problem(1, "cpu", dtype=torch.float32, factor=None, **LOSSES)
    forward = WAYS.get(way, WAYS["eager"])(layer)

    def loss_of(x, mask):
        return moe_mx.add_router_losses(0 * forward(x, mask).sum() + 7, layer)

    loss_of = loss_of if way in WAYS else compiled(loss_of)
    optimizer, scaler, expected = torch.optim.SGD(layer.parameters()), torch.amp.GradScaler("cpu", 1024.0), 0
    for share in (0.2, 0.8):
        x, mask, sequences = padded_batch([9, 4])
        loss, plain = loss_of(x, mask), weighted(plain_losses(layer, sequences))
        assert_close(loss, plain + 7, 1e-6)
        scaler.scale(loss * share).backward()
        expected += plain * share
    scaler.unscale_(optimizer)
    assert_close(layer.router.weight.grad, torch.autograd.grad(expected, layer.router.weight)[0], 1e-4)
    assert layer.load().sum() == 2 * 13 * 2
    with pytest.raises(RuntimeError, match="add_router_losses"):  # the factor of the last pass is not this one's
        (1024 * forward(x, mask).sum()).backward()
    assert moe_mx.add_router_losses(torch.tensor(3.0), layer.eval()) == 3


@pytest.mark.parametrize("added", ["after each pass", "once", "twice"])
def test_each_pass_trains_on_its_losses_once(added):
    layer, batches = moe_mx.MoE(64, 8, 4, 2, **LOSSES), torch.randn(2, 30, 64)
    add = functools.partial(moe_mx.add_router_losses, model=layer)
    if added == "after each pass":
        shares = 1, 0.25
        loss = sum(share * add(0 * layer(x).sum()) for share, x in zip(shares, batches, strict=True))
    else:
        shares, losses = (0.5, 0.5), [0 * layer(x).sum() for x in batches]
        loss = (add(sum(losses)) if added == "once" else sum(map(add, losses))) / 2
    expected = sum(share * weighted(plain_losses(layer, [x])) for share, x in zip(shares, batches, strict=True))
    assert_close(*(torch.autograd.grad(each, layer.router.weight)[0] for each in (loss, expected)), 1e-4)


@pytest.mark.parametrize("way", [*WAYS, "aot_eager with the loss", "inductor with the loss"])
@pytest.mark.parametrize("order", ["pass, add, pass, add", "pass, pass, add, add", "pass, add, add"])
def test_results_of_unequal_weights_give_each_pass_its_own_or_raise(way, order):
    layer, batches = moe_mx.MoE(64, 8, 4, 2, **LOSSES), torch.randn(2, 30, 64, requires_grad=True)
    forward = WAYS.get(way, WAYS["eager"])(layer)

    def loss_of(batches, shares):
        losses = (0 * forward(x).sum() for x in (batches[:1] if order == "pass, add, add" else batches))
        losses = {"pass, pass, add, add": list, "pass, add, add": lambda one: 2 * list(one)}.get(order, iter)(losses)
        return sum(shares[i] * moe_mx.add_router_losses(loss, layer) for i, loss in enumerate(losses))

    loss_of = loss_of if way in WAYS else compiled(loss_of, way.split()[0])
    for shares in torch.tensor([[1, 0.25], [0.5, 0.5]]):
        layer.zero_grad()
        if shares[0] != shares[1] and order != "pass, add, pass, add":
            with pytest.raises(RuntimeError, match="results of add_router_losses with different weights"):
                loss_of(batches, shares).backward()
            continue
        loss_of(batches, shares).backward()
        passes = range(order.count("pass"))
        expected = sum(shares[i] * weighted(plain_losses(layer, [batches[i]])) for i in passes)
        assert_close(layer.router.weight.grad, torch.autograd.grad(expected, layer.router.weight)[0], 1e-4)


@pytest.mark.parametrize("way", ["eager", "reentrant", "non-reentrant", "compiled", "compiled with the loss"])
def test_passes_of_unequal_weights_may_skip_a_layer(way):
    model = nn.ModuleList(moe_mx.MoE(64, 8, 4, 2, **LOSSES) for _ in range(2))
    layers, batches = [WAYS.get(way, WAYS["eager"])(layer) for layer in model], torch.randn(3, 30, 64).requires_grad_()
    passes = (1, [0, 1]), (0.25, [0]), (0.5, [1])  # each one's weight, and the layers that it runs

    def loss_of(batches):
        total = 0
        for x, (share, used) in zip(batches, passes, strict=True):
            loss = sum(0 * layers[i](x).sum() for i in used)
            moe_mx.add_router_losses(loss, model)  # as for a log
            total = total + share * moe_mx.add_router_losses(loss, model)
        return total

    loss_of = loss_of if way in WAYS else compiled(loss_of)
    for _ in range(2):
        model.zero_grad()
        loss_of(batches).backward()
        for i, layer in enumerate(model):
            ran = [(x, share) for x, (share, used) in zip(batches, passes, strict=True) if i in used]
            expected = sum(share * weighted(plain_losses(layer, [x])) for x, share in ran)
            assert_close(layer.router.weight.grad, torch.autograd.grad(expected, layer.router.weight)[0], 1e-4)
    losses = [layers[0](x).sum() for x in batches]
    with pytest.raises(RuntimeError, match="different weights"):
        sum(i * moe_mx.add_router_losses(loss, model) for i, loss in enumerate(losses)).backward()


@pytest.mark.parametrize("way", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_two_models_have_their_own_weights_in_one_loss(way):
    layers, x, shares = [moe_mx.MoE(64, 8, 4, 2, **LOSSES) for _ in range(2)], torch.randn(30, 64), (1, 0.25)

    def loss_of(x):
        losses = [0 * layer(x).sum() for layer in layers]
        return sum(share * moe_mx.add_router_losses(losses[i], layers[i]) for i, share in enumerate(shares))

    way(loss_of)(x).backward()
    for share, layer in zip(shares, layers, strict=True):
        (expected,) = torch.autograd.grad(share * weighted(plain_losses(layer, [x])), layer.router.weight)
        assert_close(layer.router.weight.grad, expected, 1e-4)


def test_each_layers_losses_must_be_added_or_given_a_factor():
    model = nn.Sequential(*(moe_mx.MoE(64, 8, 4, 2, **LOSSES) for _ in range(2)))
    x, weight = torch.randn(30, 64), model[0].router.weight
    # The last one follows a pass that failed after it had told model[1] its factor.
    for loss in (model(x).sum(), moe_mx.add_router_losses(model(x).sum(), model[1]), model[1](x).sum()):
        with pytest.raises(RuntimeError, match="add_router_losses"):
            loss.backward()
    expected = torch.autograd.grad(weighted(plain_losses(model[0], [x])), weight)[0]
    for factor in (1024, 0.25):
        moe_mx.set_router_loss_factor(model, factor)
        assert_close(torch.autograd.grad(0 * model[0](x).sum(), weight)[0], factor * expected, 1e-4)
    layer = moe_mx.MoE(64, 8, 4, 2, balance="loss", balance_rate=0)  # which has nothing to scale
    assert torch.autograd.grad(layer(x).sum(), layer.router.weight)[0].any()


def test_too_many_slots_are_refused_before_the_router_runs():
    layer = moe_mx.MoE(64, 8, 4, 2)
    layer.router.register_forward_pre_hook(lambda *_: pytest.fail("the router ran"))
    with pytest.raises(ValueError, match="tokens times top_k is 1073741826, but must be between 0 and 1073741824"):
        layer(torch.zeros(64).expand(2**29 + 1, 64))


@devices
def test_padding_reaches_nothing(device):
    layer, x, dy = moe_problem(128, device, dtype=torch.float32, shared_intermediate_size=32, **LOSSES)
    mask, alone = torch.arange(128, device=device) % 4 == 1, copy.deepcopy(layer)
    x[~mask] = torch.nan
    y, dx, *gradients = run_moe(layer, x, dy, lambda x: layer(x, mask.long()))
    assert not y[~mask].any() and not dx[~mask].any()
    for actual, expected in zip([y[mask], dx[mask], *gradients], run_moe(alone, x[mask], dy[mask]), strict=True):
        assert_close(actual, expected, 1e-4)
    assert layer.load().sum() == 64 and torch.equal(layer.update_balance(), alone.update_balance())

    results = run_moe(layer, x, dy, lambda x: layer(x, torch.zeros_like(mask)))
    assert not any(t.any() for t in (*results, *layer.losses().values(), layer.load()))


@devices
@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"score": "sigmoid", "routed_scale": 2}])
def test_replayed_experts_get_the_routers_present_weights(device, options):
    layer, x, dy = moe_problem(60, device, dtype=torch.float32, **options)
    recorded = []
    layer.router.register_forward_hook(lambda module, inputs, output: recorded.append(output))
    expected, index = run_moe(layer, x, dy), recorded[0][0]
    assert_same(run_moe(layer, x, dy, lambda x: layer(x, top_k_index=index)), expected)

    layer.update_balance()
    layer.router.weight.data.normal_(std=0.1)
    index[0, 0] = index[1, 0] = index[1, 1] = 4
    run_moe(layer, x, dy, lambda x: layer(x.view(3, 20, 64), top_k_index=index.view(3, 20, 2).int()).view(60, 64))
    logits = x @ layer.router.weight.T
    scores = logits.sigmoid() if "score" in options else logits.softmax(1)
    weights = nn.functional.pad(scores, (0, 1)).gather(1, index)
    if options.get("normalize", True):
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num()
    assert_close(recorded[-1][1], weights * options.get("routed_scale", 1), 1e-5)
    assert torch.equal(layer.load(), index.flatten().bincount()[:4]) and layer.router.weight.grad.isfinite().all()


@devices
@pytest.mark.parametrize("how", ["option", "option, then a cast", "option, under autocast", "cast of the router"])
def test_a_float32_router_beside_bfloat16_experts(device, how):
    options = {"router_dtype": torch.float32} if "option" in how else {}
    layer, x, dy = moe_problem(50, device, dtype=torch.bfloat16, **options)
    layer.router.float().weight.data.normal_(std=0.1)
    scores = (x.float() @ layer.router.weight.T).softmax(1)
    if "then" in how:
        layer.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled="autocast" in how):
        y, dx, _, _, dw = run_moe(layer, x, dy)
        assert_close(layer.router(x)[2], scores, 1e-5)
    assert y.dtype == dx.dtype == torch.bfloat16 and dw.dtype == torch.float32 and dw.any()


class OwnRouter(nn.Module):
    """What ours does by default."""

    def __init__(self, device):
        super().__init__()
        self.gate = nn.Linear(64, 4, bias=False, device=device)

    def forward(self, hidden, bias, index=None):
        logits = self.gate(hidden)
        if index is None:
            index = (logits.softmax(1) + (0 if bias is None else bias)).topk(2).indices
        return index, logits.gather(1, index).softmax(1), logits


@pytest.mark.parametrize("options", [LOSSES, {"balance": "bias", "balance_rate": 0.1}])
def test_a_users_router_keeps_the_balancing(options):
    ours, x, dy = moe_problem(80, "cpu", dtype=torch.float32, **options)
    theirs, *_ = moe_problem(1, "cpu", dtype=torch.float32, router=(own := OwnRouter("cpu")), **options)
    theirs.experts.load_state_dict(ours.experts.state_dict())
    own.gate.weight.data.copy_(ours.router.weight)
    for extra in ({}, {"mask": x[:, 0] > 0}, {"top_k_index": torch.rand(80, 4).topk(2).indices}):
        results = [
            [*run_moe(layer, x, dy, lambda x: layer(x, **extra)), *layer.losses().values(), layer.update_balance()]  # noqa: B023
            for layer in (theirs, ours)
        ]
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, 1e-4)


def every_option(kind, device):
    """A layer, and the arguments of its forward."""
    choice = {"groups": 2, "top_groups": 1, "routed_scale": 2.5, "router_bias": True, "router_dtype": torch.float32}
    options = {
        "losses": choice | LOSSES | {"balance_over": "step", "shared_intermediate_size": 32},
        "bias": choice | {"score": "sigmoid", "balance": "bias", "sequence_loss_rate": 0.25},
        "replay": LOSSES,
        "own router": LOSSES | {"router": OwnRouter(device)},
    }[kind]
    x, mask, _ = padded_batch([12, 5], device)
    index = torch.rand(2, 12, 4, device=device).topk(2).indices if kind == "replay" else None
    return moe_problem(1, device, dtype=torch.float32, factor=None, **options)[0], (x, mask, index)


def train_step(layer, forward, x, *inputs):
    """Two micro-batches."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    for sign in (1, -1):
        loss = moe_mx.add_router_losses(forward(sign * x, *inputs).square().sum(), layer)
        (loss / 2).backward()
    gradients = [parameter.grad for parameter in layer.parameters()]
    return loss.detach(), x.grad, *gradients, *layer.losses().values(), layer.load(), layer.update_balance()


kinds = pytest.mark.parametrize("kind", ["losses", "bias", "replay", "own router"])


@devices
@kinds
@pytest.mark.parametrize(
    "way", ["reentrant", "non-reentrant", "selective", "compiled and checkpointed", "compiled and selective"]
)
def test_every_option_compiles_and_is_checkpointed(device, kind, way):
    layer, inputs = every_option(kind, device)
    twin = copy.deepcopy(layer)
    for actual, expected in zip(
        train_step(twin, WAYS[way](twin), *inputs), train_step(layer, layer, *inputs), strict=True
    ):
        assert_close(actual, expected, 1e-4)


@pytest.mark.gpu
@kinds
def test_every_option_runs_without_a_sync_and_in_a_cuda_graph(kind):
    layer, inputs = every_option(kind, "cuda")
    twin = copy.deepcopy(layer)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        train_step(layer, layer, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = train_step(layer, layer, *inputs)
    train_step(twin, twin, *inputs)
    for _ in range(2):
        inputs[0].data.normal_()
        inputs[1].logical_not_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = train_step(twin, twin, *inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph.replay()
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, 1e-4)


@devices
def test_inductor_reads_the_factor_and_the_load_when_backward_runs(device):
    """Both forward passes come first, as in a pipeline."""
    layer, (x, mask, _) = every_option("bias", device)
    results = []
    for module in (copy.deepcopy(layer), layer):
        forward = module if module is layer else compiled(module, "inductor")
        losses = [moe_mx.add_router_losses(0 * forward(each, mask).sum(), module) for each in (x, (-x).detach())]
        for factor, loss in zip((3, 0.5), losses, strict=True):
            (factor * loss).backward()
        results.append((module.router.weight.grad, module.load()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("router", ["trained", "frozen", "own"])
@pytest.mark.parametrize("split", ["autograd.grad", "a pipeline stage"])
def test_the_load_counts_once_when_backward_is_split(router, split):
    options = {"router": OwnRouter("cpu")} if router == "own" else {}
    layer, x, dy = moe_problem(50, "cpu", dtype=torch.float32, **LOSSES, **options)
    layer.router.requires_grad_(router != "frozen")
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    expected, load = run_moe(layer, x, dy)[2:][: len(trained)], layer.update_balance()
    layer.zero_grad()
    y = layer(x.requires_grad_())
    if split == "autograd.grad":
        torch.autograd.grad(y, x, dy, retain_graph=True)
    else:
        # This detaches what it is given, and torch 2.11 then loses the graph of any `autograd.Function`.
        _, groups = stage_backward_input([y.clone()], [dy], [x], iter(trained))
    if router == "trained":
        assert not layer.load().any()
    if split == "autograd.grad":
        y.backward(dy)
    else:
        stage_backward_weight(iter(trained), groups)
    assert torch.equal(layer.load(), load) and load.sum() == 100
    assert_same([parameter.grad for parameter in trained], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3, "top_groups": 1}, "groups is 3, but must divide"),
        ({"groups": 2}, "top_groups must say"),
        ({"top_groups": 2}, "top_groups is 2"),
        ({"groups": 4, "top_groups": 1}, "leaves 1 experts, but top_k is 2"),
        ({"routed_scale": 0}, "routed_scale is 0"),
        ({"z_loss_rate": float("nan")}, "z_loss_rate is nan"),
        ({"sequence_loss_rate": "1e-4"}, "sequence_loss_rate is '1e-4'"),
        ({"balance_over": "step"}, "nothing is balanced"),
        ({"router_dtype": torch.float16}, "router_dtype is torch.float16"),
        ({"router": nn.Identity(), "routed_scale": 2}, "would have no effect"),
        ({"router": OwnRouter}, "router is a type"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        moe_mx.MoE(16, 8, 4, 2, **options)


def test_a_bad_input_is_named():
    layer, x = moe_mx.MoE(64, 8, 4, 2, balance="loss"), torch.randn(3, 5, 64)
    for message, call in {
        r"mask has shape \[5, 3\], but must be \[3, 5\]": lambda: layer(x, torch.ones(5, 3).bool()),
        "mask has dtype torch.float32": lambda: layer(x, torch.ones(3, 5)),
        r"top_k_index has shape \[15, 3\]": lambda: layer(x, top_k_index=torch.ones(15, 3).long()),
        "top_k_index holds -1": lambda: layer(x, top_k_index=torch.full((15, 2), -1)),
        r"the ids, has shape \[15, 2\]": lambda: moe_mx.MoE(64, 8, 4, 1, router=OwnRouter("cpu"))(x),
        r"loss has shape \[3, 5, 64\]": lambda: moe_mx.add_router_losses(x, layer),
        "without a moe_mx.MoE": lambda: moe_mx.add_router_losses(x.sum(), layer.experts),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
