"""`MoE` under what other libraries do to modules."""

import copy
import io

import pytest
import torch

import moe_mx
from tests.helpers import assert_close, assert_same, moe_problem, run_moe

OPTIONS = {"balance": "bias", "z_loss_rate": 0.1, "router_bias": True, "shared_intermediate_size": 32}


def problem():
    layer, x, dy = moe_problem(40, "cpu", dtype=torch.float32, **OPTIONS)
    layer.router.bias.copy_(torch.tensor([0.1003, 0, -0.1003, 0.0501]))
    return layer, x, dy


def step(layer, x, dy):
    moe_mx.set_router_loss_factor(layer, 1)
    return *run_moe(layer, x, dy), layer.losses()["z"], layer.update_balance(), layer.state_dict()["router.bias"]


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading_gives_the_same_bits(offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    layer, x, _ = problem()
    with torch.no_grad():
        expected = layer(x, x[:, 0] > 0)
        accelerate.cpu_offload(layer, torch.device("cpu"), offload_buffers=offload_buffers)
        assert layer.router.weight.is_meta
        assert_same([layer(x, x[:, 0] > 0), layer.eval()(x, x[:, 0] > 0)], [expected] * 2)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_parameters": ["router.weight"]},
        {"target_parameters": ["router.weight", "experts.gate_up_proj", "experts.down_proj"]},
        {"target_parameters": ["experts.down_proj", "shared_expert.down_proj"]},
        {"target_parameters": ["experts.down_proj"], "modules_to_save": ["router"]},
    ],
    ids=["router", "router and experts", "experts", "a trained copy of the router"],
)
def test_adapters_train_and_keep_the_balancing(targets):
    peft = pytest.importorskip("peft")
    layer, x, dy = problem()
    expected = step(copy.deepcopy(layer), x, dy)
    model = peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(r=2, target_modules=[], **targets))
    loss = moe_mx.add_router_losses((model(x) * dy).sum(), model)
    loss.backward()
    assert_close(loss, (expected[0] * dy).sum() + 0.1 * expected[-3], 1e-5)
    assert_same([layer.losses()["z"], layer.update_balance()], expected[-3:-1])
    trained = [p for name, p in model.named_parameters() if p.requires_grad and "lora_A" not in name]
    assert len(trained) >= len(targets["target_parameters"]) and all(p.grad.any() for p in trained)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loads_inside_a_transformers_model(tmp_path, dtype):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.moe = moe_mx.MoE(64, 48, 4, 2, **OPTIONS)
            self.post_init()

    layer, x, dy = problem()
    model = Model(transformers.PretrainedConfig())
    model.moe.load_state_dict(layer.state_dict())
    model.save_pretrained(tmp_path)
    torch.use_deterministic_algorithms(True)  # fills uninitialized memory
    try:
        loaded = Model.from_pretrained(tmp_path, dtype=dtype).train()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(step(loaded.moe, x.to(dtype), dy.to(dtype)), step(layer.to(dtype), x.to(dtype), dy.to(dtype)))


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_meta(layer, assign):
    with torch.device("meta"):
        twin = moe_mx.MoE(64, 48, 4, 2, **OPTIONS)
    twin = twin if assign else twin.to_empty(device="cpu")
    twin.load_state_dict(copy.deepcopy(layer.state_dict()), assign=assign)
    return twin.to("cpu")


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, pickled, lambda layer: from_meta(layer, True), lambda layer: from_meta(layer, False)],
    ids=["deepcopy", "pickle", "assign", "to_empty"],
)
def test_a_copy_trains_the_same_and_apart(duplicate):
    layer, x, dy = problem()
    step(layer, x, dy)
    twin = duplicate(layer)
    assert_same(step(twin, x, dy), step(layer, x, dy))


def test_casts_keep_the_bias_and_the_factor():
    layer, x, dy = problem()
    expected = step(copy.deepcopy(layer).bfloat16().float(), x, dy)
    bias = layer.router.bias.clone()
    assert torch.equal(layer.bfloat16().router.bias, bias)
    assert_same(step(layer.type(torch.float32), x, dy), expected)
