"""Against megatron-core's own `SequentialMLP`, in its real MoE layer, DDP and checkpoints."""

import contextlib
import dataclasses
import functools
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moe_mx
from tests.helpers import assert_close, assert_same, devices, error
from tests.test_docs import samples

core = pytest.importorskip("megatron.core")
from megatron.core import activations, dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec  # noqa: E402
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module  # noqa: E402
from megatron.core.transformer.mlp import MLP  # noqa: E402
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP  # noqa: E402

from moe_mx.integrations.megatron import Experts  # noqa: E402
from moe_mx.integrations.megatron import settings as megatron_settings  # noqa: E402

VARIANTS = {
    "swiglu": {},
    "ungated": {"gated_linear_unit": False, "activation_func": F.gelu},
    "biased and clamped": {"add_bias_linear": True, "activation_func_clamp_value": 1.0},
    "probs on input": {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
    "all-to-all": {"moe_token_dispatcher_type": "alltoall"},
    "squared relu": {"gated_linear_unit": False, "activation_func": activations.squared_relu},
    "quick geglu": {"activation_func": activations.quick_gelu, "glu_linear_offset": 1.0},
    "fast geglu": {"activation_func": activations.fast_gelu},
    "generic, of its own": {"activation_func": F.softplus, "activation_func_clamp_value": 1.0},
    "generic, soft clamps": {"activation_func_tanh_clamp_scale": 0.5, "activation_func_tanh_clamp_scale_linear": 0.8},
    "generic, ungated soft clamp": {"gated_linear_unit": False, "activation_func_tanh_clamp_scale": 0.5},
}
SETTINGS = {field.name for field in dataclasses.fields(TransformerConfig)}


def need(*settings):
    if missing := set(settings) - SETTINGS:
        pytest.skip(f"megatron-core {core.__version__} lacks {missing}")


@contextlib.contextmanager
def megatron(folder, device="cpu", rank=0, world=1, **sizes):
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        # Without Transformer Engine, the router of 0.16 reads a name that it never defined.
        patch.setattr("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, raising=False)
        if device == "cpu":
            # Megatron's router, DDP and checkpoints ask for the current GPU, and take whatever device they are told.
            patch.setattr(torch.cuda, "current_device", lambda: "cpu")
            for name in ("synchronize", "Stream", "Event", "stream", "current_stream"):
                patch.setattr(torch.cuda, name, mock.MagicMock())
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world)
        try:
            parallel_state.initialize_model_parallel(**sizes)
            yield
        finally:
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()


@pytest.fixture
def device(request, tmp_path):
    device = getattr(request, "param", "cpu")
    with megatron(tmp_path, device):
        yield device


on_each_device = pytest.mark.parametrize(*devices.args, indirect=True)


def moe_config(device="cpu", kind=TransformerConfig, **options):
    defaults = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False, "moe_router_topk": 2}
    defaults["moe_token_dispatcher_type"] = "allgather"
    return kind(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=2,
        num_moe_experts=4,
        moe_ffn_hidden_size=96,
        init_method_std=0.125,
        use_cpu_initialization=device == "cpu",
        **defaults | options,
    )


def build(spec, config):
    builder = spec if isinstance(spec, functools.partial) else functools.partial(build_module, spec)
    return builder(config=config, layer_number=1)


def moe_layer(ours, device="cpu", seed=0, config=None, params=None, **options):
    need(*options)
    spec = get_moe_module_spec(use_te=False, num_experts=4, moe_grouped_gemm=False)
    if ours:
        submodules = spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules
        submodules.experts = ModuleSpec(Experts, params or {})
    torch.manual_seed(seed)
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
    layer = build(spec, config or moe_config(device, **options)).to(device)
    for name, parameter in layer.experts.named_parameters():
        if "bias" in name:
            torch.nn.init.constant_(parameter, 0.3 + seed)
    for expert in getattr(layer.experts, "local_experts", ()):
        # Megatron adds a bias to this output in place, which autograd refuses unless it is a copy.
        expert.linear_fc2.register_forward_hook(lambda _, __, output: (output[0].clone(), output[1]))
    return layer


def stacked(experts, of=lambda parameter: parameter):
    """Something of each parameter, laid out as in our module and in its order."""
    if isinstance(experts, Experts):
        return [of(parameter) for parameter in experts.parameters()]
    names = [f"linear_{fc}.{kind}" for kind in ("weight", "bias") for fc in ("fc1", "fc2")]
    each = [dict(expert.named_parameters()) for expert in experts.local_experts]
    join = {"weight": torch.stack, "bias": torch.cat}
    return [join[name.partition(".")[2]]([of(own[name]) for own in each]) for name in names if name in each[0]]


def run(layer, device="cpu"):
    """Returns y and the gradients of x, the router and the experts."""
    torch.manual_seed(1 + dist.get_rank())
    x, dy = torch.randn(2, 60, 2, 64, device=device)
    y, _ = layer(x.requires_grad_())
    y.backward(dy)
    return y, x.grad, layer.router.weight.grad, *stacked(layer.experts, lambda parameter: parameter.grad)


def assert_like_stock(device="cpu", **options):
    ours, stock = moe_layer(True, device, **options), moe_layer(False, device, **options)
    assert_same(stacked(ours.experts), stacked(stock.experts))
    assert {p.allreduce for p in ours.experts.parameters()} == {dist.get_world_size() == 1}
    errors = [error(*pair) for pair in zip(run(ours, device), run(stock, device), strict=True)]
    # Quantization moves a few values across a clamp, which switches their gradient on or off.
    assert max(errors) < (0.2 if "activation_func_clamp_value" in options else 0.1), errors
    assert min(errors[:5]) > 0.01, errors


@on_each_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_layer_starts_like_stock_and_is_close_to_it(device, variant):
    moe_mx.kernels_used(reset=True)
    assert_like_stock(device, **VARIANTS[variant])
    ops = {choice.request.op for choice in moe_mx.kernels_used()}
    assert ("activate" in ops) != variant.startswith("generic") and not ops & {"route", "combine"}


def test_the_sample_in_the_docs_builds_our_experts(device):
    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    exec(samples(page[: page.index("## TRL")]), names := {})
    assert isinstance(build(names["moe_spec"], moe_config()).experts, Experts)


@pytest.mark.parametrize("block", [1, 32])
def test_interleaved_gates_are_the_plain_ones_reordered(device, block):
    options = {"params_dtype": torch.bfloat16, "bf16": True}
    ours, stock = moe_layer(True, moe_mlp_glu_interleave_size=block, **options), moe_layer(False, **options)
    ours.experts.fc1_weight.data = ours.experts.fc1_weight.view(4, 2, -1, block, 64).transpose(1, 2).reshape(4, 192, 64)
    inputs = torch.randn(40, 64).bfloat16(), torch.tensor([10, 5, 0, 25]), torch.rand(40)
    assert 0.01 < error(ours.experts(*inputs)[0], stock.experts(*inputs)[0]) < 0.1


def test_a_setting_that_we_do_not_know_is_refused_unless_it_is_ignored(device):
    fields = [("activation_func_twist", float, 0.0), ("seq_length", int, 0)]
    later = dataclasses.make_dataclass("LaterConfig", fields, bases=(TransformerConfig,))
    moe_layer(True, config=moe_config(kind=later, seq_length=8))
    with pytest.raises(NotImplementedError, match=r"activation_func_twist is 2\.0.*ignore"):
        moe_layer(True, config=moe_config(kind=later, activation_func_twist=2.0))
    config = moe_config(kind=later, activation_func_twist=2.0)
    assert isinstance(moe_layer(True, config=config, params={"ignore": ["activation_func_twist"]}).experts, Experts)


@pytest.mark.parametrize(
    ("name", "value"),
    [("moe_paged_stash", True), ("moe_dispatch_fwd_dtype", "mxfp8"), ("expert_gtp_weight_remat_size", 2)],
)
def test_settings_that_need_megatrons_own_experts_are_refused(name, value):
    need(name)
    setattr(config := moe_config(), name, value)
    with pytest.raises(NotImplementedError, match=f"{name} is {value!r}"):
        megatron_settings.check_settings(config, ())


def test_every_setting_that_megatrons_experts_read_is_accounted_for():
    """Each of the others is implemented, known to be harmless, or refused."""
    source = "".join(inspect.getsource(cls) for cls in (MLP, SequentialMLP, TEGroupedMLP))
    read = set(re.findall(r"config\.(\w+)", source)) & SETTINGS
    followed = "gated_linear_unit|hidden_size|(output_layer_)?init_method|gtp_weight_remat_size"
    same_maths = "cpu_offloading.*|.*offload.*|recompute_.*|delay_wgrad_compute|deterministic_mode|.*op_fuser"
    unexplained = {name for name in read if not re.fullmatch(f"{followed}|{same_maths}|fp[48](_recipe)?", name)}
    assert len(read) > 15 and not {name for name in unexplained if not megatron_settings.SUSPECT.search(name)}


@on_each_device
@pytest.mark.parametrize("variant", ["swiglu", "biased and clamped"])
@pytest.mark.parametrize("overlap", [False, True])
def test_ddp_gets_each_micro_batch_once_in_main_grad(device, variant, overlap):
    results, in_place = [], []
    for fusion in (True, False):
        layer = moe_layer(True, device, gradient_accumulation_fusion=fusion, **VARIANTS[variant])
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=overlap)
        model = DistributedDataParallel(layer.config, ddp_config, layer)
        for _ in range(2):
            model.zero_grad_buffer()
            for micro_batch, x in enumerate(torch.randn(3, 40, 1, 64, device=device)):
                with contextlib.nullcontext() if micro_batch == 2 else model.no_sync():
                    model(x)[0].square().sum().backward()
            model.finish_grad_sync()
        assert all(parameter.grad is None for parameter in layer.parameters())
        results.append([parameter.main_grad for parameter in layer.parameters()])
        in_place.append(layer.experts.fc1_weight.grad_added_to_main_grad)
    assert in_place == [True, False]
    for fused, added in zip(*results, strict=True):
        assert added.any()
        assert_close(fused, added, 1e-5)


@on_each_device
def test_a_rank_without_tokens_has_zero_gradients(device):
    experts = moe_layer(True, device).experts
    y, _ = experts(torch.empty(0, 64, device=device), torch.zeros(4, dtype=torch.long), torch.empty(0, device=device))
    y.sum().backward()
    assert y.shape == (0, 64)
    assert all(not parameter.grad.any() for parameter in experts.parameters())


def test_counts_are_checked(device):
    experts, x, probs = moe_layer(True).experts, torch.randn(10, 64), torch.rand(10)
    with pytest.raises(ValueError, match=r"tokens_per_expert has shape \[2\]"):
        experts(x, torch.tensor([5, 5]), probs)
    with pytest.raises(ValueError, match="is 11"):
        experts(x, torch.tensor([5, 5, 0, 1]), probs)
    y, _ = experts(x, torch.tensor([5, 0, 0, 2]), probs)
    assert y[:7].any(1).all() and not y[7:].any()


def assert_checkpoints_cross(folder, singleton, **options):
    metadata = {"singleton_local_shards": singleton, "dp_cp_group": parallel_state.get_data_parallel_group(True)}
    for ours in (True, False):
        source, target = moe_layer(ours, **options), moe_layer(not ours, seed=1, **options)
        path = folder / f"{ours}-{singleton}"
        path.mkdir(exist_ok=True)
        dist_checkpointing.save(source.sharded_state_dict(metadata=metadata), str(path))
        target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(metadata=metadata), str(path)))
        assert_same(stacked(target.experts), stacked(source.experts))


@pytest.mark.parametrize(
    ("variant", "singleton"), [("biased and clamped", False), ("swiglu", True), ("ungated", False)]
)
def test_checkpoints_load_into_stock_experts_and_back(device, variant, singleton, tmp_path):
    assert_checkpoints_cross(tmp_path, singleton, **VARIANTS[variant])


def assert_ddp_keeps_each_ranks_part(**options):
    """No other rank holds these weights, so DDP may scale their gradients but not mix them."""
    plain, layer = moe_layer(True, **options), moe_layer(True, **options)
    model = DistributedDataParallel(layer.config, DistributedDataParallelConfig(), layer)
    x = torch.randn(2, 40, 1, 64)[dist.get_rank()]
    model.zero_grad_buffer()
    for each in (plain, model):
        each(x)[0].square().sum().backward()
    model.finish_grad_sync()
    assert_close(layer.experts.fc1_weight.main_grad, plain.experts.fc1_weight.grad / 2, 1e-5)


def on_two_ranks(rank, folder):
    for name in ("expert_model_parallel_size", "expert_tensor_parallel_size"):
        (folder / name).mkdir(exist_ok=True)
        with megatron(folder / name, rank=rank, world=2, **{name: 2}):
            assert_like_stock(**{name: 2})
            assert_ddp_keeps_each_ranks_part(**{name: 2})
            for singleton in (False, True):
                assert_checkpoints_cross(folder / name, singleton, **{name: 2})


def test_expert_and_tensor_parallelism(tmp_path):
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path,), nprocs=2)
