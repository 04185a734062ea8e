import copy
import dataclasses

import pytest
import torch

import moe_mx
from tests.helpers import assert_close, devices, error, offsets

pytest.importorskip("torchtitan")
from torchtitan.config.override import apply_overrides

from moe_mx.integrations.torchtitan import STOCK, experts

OVERRIDE = "moe_mx.integrations.torchtitan.experts"
RECIPES = {"qwen3": "qwen3_moe_debug", "gpt_oss": "gpt_oss_debugmodel", "deepseek_v3": "deepseek_v3_debugmodel"}
IS_0_3 = STOCK.__name__ == "GroupedExperts"
with_recipes = pytest.mark.skipif(not IS_0_3, reason="written for the command line of torchtitan 0.3")


def recipe(model, *arguments):
    """The model config that torchtitan's trainer makes of this command line."""
    from torchtitan.config import ConfigManager

    config = ConfigManager().parse_args(["--module", model, "--config", RECIPES[model], *arguments])
    config.model_spec.model.update_from_config(config=config)
    apply_overrides(config.override, config)
    return config.model_spec.model


def randomized(config):
    torch.manual_seed(0)
    module = config.build()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return module.bfloat16()


def assert_close_but_not_equal(ours, stock, x, *inputs):
    """In the output, and in the gradients of x and of each weight."""
    results = []
    for module in (ours, stock):
        y = module(x.requires_grad_(), *inputs)
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
        results.append((y, *torch.autograd.grad(y, (x, *(p for p in module.parameters() if p.ndim > 2)), dy)))
    for actual, expected in zip(*results, strict=True):
        assert 0.01 < error(actual, expected) < 0.1


@with_recipes
@pytest.mark.parametrize("model", RECIPES)
def test_the_command_line_reaches_every_layer_and_keeps_the_checkpoint(model):
    with torch.device("meta"):
        stock = recipe(model).build()
        ours = recipe(model, "--override.imports", OVERRIDE + '={"scales": "shared"}').build()
    configs = [module.moe_mx_config for module in ours.modules() if isinstance(module, STOCK)]
    assert configs and set(configs) == {moe_mx.Config(scales="shared")}
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in stock.state_dict().items()}


@with_recipes
@pytest.mark.parametrize("model", RECIPES)
def test_a_recipes_moe_layer_is_close_to_stock(model):
    configs = (recipe(model, *arguments).layers[-1].moe for arguments in (("--override.imports", OVERRIDE), ()))
    ours, stock = (randomized(config) for config in configs)
    assert_close_but_not_equal(ours, stock, torch.randn(1, 24, ours.router.gate.in_features).bfloat16())


def stock_module():
    """The config of the module that the override replaces, and its inputs."""
    x, sizes = torch.randn(50, 64).bfloat16(), [20, 0, 30]
    if IS_0_3:
        return STOCK.Config(dim=64, hidden_dim=96, num_experts=3), x, torch.tensor(sizes)
    return STOCK.Config(group_size=3, in_features=64, out_features=96, num_linears=2), x, offsets(sizes, "cpu")


@devices
def test_the_module_is_close_to_stock(device):
    config, *inputs = stock_module()
    modules = randomized(experts(config)), randomized(config)
    assert_close_but_not_equal(*(each.to(device) for each in (*modules, *inputs)))


def test_compiles_as_one_graph():
    config, *inputs = stock_module()
    module = randomized(experts(config))
    assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), module(*inputs), 1e-6)


def test_the_config_can_be_copied_and_logged():
    config = experts(stock_module()[0], rounding="floor")
    assert copy.deepcopy(config).to_dict()["moe_mx_config"] == dataclasses.asdict(moe_mx.Config(rounding="floor"))


def test_mistakes_are_refused():
    config = stock_module()[0]
    with pytest.raises(ValueError, match="scales is 'loose'"):
        experts(config, scales="loose")
    with pytest.raises(ValueError, match="has a grouped GEMM of its own"):
        experts(experts(config))
