import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import moe_mx
from tests.helpers import assert_close, devices, error, offsets
from tests.parallel.ranks import on_ranks

pytest.importorskip("torchtitan")
from torchtitan.config.override import apply_overrides

from moe_mx.integrations.torchtitan import STOCK, experts, fused_experts

OVERRIDE = "moe_mx.integrations.torchtitan.experts"
FUSED = "moe_mx.integrations.torchtitan.fused_experts"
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
@pytest.mark.parametrize("override", [OVERRIDE, FUSED])
@pytest.mark.parametrize("model", RECIPES)
def test_the_command_line_reaches_every_layer_and_keeps_the_checkpoint(model, override):
    with torch.device("meta"):
        stock = recipe(model).build()
        ours = recipe(model, "--override.imports", override + '={"scales": "shared"}').build()
    configs = [module.moe_mx_config for module in ours.modules() if isinstance(module, STOCK)]
    assert configs and set(configs) == {moe_mx.Config(scales="shared")}
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in stock.state_dict().items()}


@with_recipes
@pytest.mark.parametrize("model", RECIPES)
def test_a_recipes_moe_layer_is_close_to_stock(model):
    configs = (recipe(model, *arguments).layers[-1].moe for arguments in (("--override.imports", OVERRIDE), ()))
    ours, stock = (randomized(config) for config in configs)
    assert_close_but_not_equal(ours, stock, torch.randn(1, 24, ours.router.gate.in_features).bfloat16())


@with_recipes
@pytest.mark.parametrize("model", RECIPES)
def test_a_recipes_fused_layer_is_close_to_stock(model):
    configs = (recipe(model, *arguments).layers[-1].moe for arguments in (("--override.imports", FUSED), ()))
    ours, stock = (randomized(config) for config in configs)
    ours.load_state_dict(stock.state_dict())
    x, dy = torch.randn(2, 1, 24, ours.router.gate.in_features).bfloat16()
    moe_mx.kernels_used(reset=True)
    results = []
    for module in (ours, stock):
        (y := module(own := x.clone().requires_grad_())).backward(dy)
        for parameter in module.parameters():
            parameter.data = parameter.grad  # so that the state_dict has the gradients, under the stock keys
        results.append({"y": y, "dx": own.grad} | module.state_dict())
    assert {"route", "activate"} <= {choice.request.op for choice in moe_mx.kernels_used()}
    assert error(results[0]["y"], results[1]["y"]) > 0.001
    for name, expected in results[1].items():
        assert_close(results[0][name], expected, 0.12, name)


EP, TP = "--parallelism.expert_parallel_degree 2", "--parallelism.tensor_parallel_degree 2"
COMPILE = "--compile.enable --compile.backend aot_eager"
DTENSOR = "--parallelism.spmd_backend partial_dtensor"  # the default's eager all-to-all does not run on gloo
PP = "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule InterleavedZeroBubble"
CP = "--parallelism.context_parallel_degree 2 --training.seq_len 256 --training.local_batch_size 1"
CHECKED = "--debug.spmd_typechecking"
NO_AC = "activation-checkpoint:none"  # which that checker and that schedule need
# A stock run's arguments, and the override and arguments of each run that sees the same batches and must follow it.
RUNS = {
    "data and expert": ("", [(FUSED, ""), (FUSED, f"{EP} {COMPILE}"), (OVERRIDE, f"{EP} {COMPILE}")]),
    "tensor and pipeline": (
        TP,
        [(FUSED, f"{TP} {CHECKED} {NO_AC}"), (FUSED, f"{TP} {EP} {DTENSOR}"), (FUSED, f"{PP} {NO_AC}")],
    ),
    "context": (CP, [(FUSED, CP)]),
}


@with_recipes
@pytest.mark.parametrize("parallelism", RUNS)
@on_ranks
def test_the_trainers_losses_follow_the_stock_runs(parallelism, tmp_path):
    from tests.integrations import titan_trainer

    titan_trainer.prepare(tmp_path)
    stock, runs = RUNS[parallelism]
    stock_losses, stock_norms, ops = titan_trainer.train(tmp_path, stock)
    assert not ops and stock_losses[-1] < stock_losses[0] - 0.5
    for override, arguments in runs:
        losses, norms, ops = titan_trainer.train(tmp_path, f"--override.imports {override} {arguments}")
        assert "grouped_wgrad" in ops and ("activate" in ops) == (override == FUSED), arguments
        if dist.get_rank() == 1:  # the last stage of a pipeline
            assert (losses - stock_losses).abs().max() < 0.01, (arguments, losses, stock_losses)
            assert_close(norms, stock_norms, 0.01, arguments)


@with_recipes
@on_ranks
def test_gpt_oss_adds_its_bias_once_under_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    placements = {"mlp1_weight_EGD": Shard(1), "mlp1_bias_EG": Shard(1), "mlp2_weight_EDF": Shard(2)}
    routed = recipe("gpt_oss").layers[-1].moe.routed_experts
    routed.inner_experts.hidden_dim = 64
    x, dy = torch.randn(2, 32, routed.inner_experts.dim).bfloat16()
    results = []
    for config in (fused_experts(routed), routed):
        module = randomized(config.inner_experts)
        module.mlp2_bias_ED.data *= 10
        for name, whole in list(module.named_parameters()):
            part = distribute_tensor(whole.detach(), mesh, [placements.get(name, Replicate())])
            module.register_parameter(name, torch.nn.Parameter(part))
        (y := module(x, torch.full((8,), 4))).backward(dy)
        results.append([y, *(parameter.grad.to_local() for parameter in module.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 0.1)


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


@with_recipes
def test_experts_whose_maths_we_do_not_know_are_not_fused():
    routed = recipe("qwen3").layers[-1].moe.routed_experts
    with pytest.raises(ValueError, match="does not know what MoeMxGroupedExperts computes"):
        fused_experts(dataclasses.replace(routed, inner_experts=experts(routed.inner_experts)))
    with pytest.raises(ValueError, match="would drop what MoeMxRoutedExperts adds"):
        fused_experts(fused_experts(routed))
