"""Against megatron-core's own `SequentialMLP`, in its real MoE layer, DDP and checkpoints."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.helpers import assert_close, assert_same, devices, error
from tests.integrations.models import ops_run

core = pytest.importorskip("megatron.core")
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec  # noqa: E402
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module  # noqa: E402

from moe_mx.integrations.megatron import Experts  # noqa: E402

VARIANTS = {
    "swiglu": {},
    "ungated": {"gated_linear_unit": False, "activation_func": F.gelu},
    "biased and clamped": {"add_bias_linear": True, "activation_func_clamp_value": 1.0, "glu_linear_offset": 1.0},
    "probs on input": {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
}


@contextlib.contextmanager
def megatron(folder, device="cpu", rank=0, world=1, **sizes):
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        # Without Transformer Engine, the router of 0.16 reads a name that it never defined.
        patch.setattr("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, raising=False)
        if device == "cpu":
            # Megatron's router, DDP and checkpoints ask for the current GPU, and take whatever device they are told.
            patch.setattr(torch.cuda, "current_device", lambda: "cpu")
            patch.setattr(torch.cuda, "synchronize", lambda: None)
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


def moe_layer(ours, device="cpu", seed=0, **options):
    defaults = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False, "moe_router_topk": 2}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=2,
        num_moe_experts=4,
        moe_ffn_hidden_size=96,
        init_method_std=0.125,
        use_cpu_initialization=device == "cpu",
        **defaults | options,
    )
    spec = get_moe_module_spec(use_te=False, num_experts=4)
    if ours:
        spec.submodules.experts = ModuleSpec(Experts)
    torch.manual_seed(seed)
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
    layer = build_module(spec, config=config, layer_number=1).to(device)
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
    assert {p.allreduce for p in ours.experts.parameters()} == {p.allreduce for p in stock.experts.parameters()}
    errors = [error(*pair) for pair in zip(run(ours, device), run(stock, device), strict=True)]
    # Quantization moves a few values across a clamp, which switches their gradient on or off.
    assert max(errors) < (0.2 if "activation_func_clamp_value" in options else 0.1), errors
    assert min(errors[:5]) > 0.01, errors


@on_each_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_layer_starts_like_stock_and_is_close_to_it(device, variant):
    ops = ops_run(lambda: assert_like_stock(device, **VARIANTS[variant]))
    assert ("activate" in ops) == (variant in ("swiglu", "probs on input"))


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


def on_two_ranks(rank, folder):
    for name in ("expert_model_parallel_size", "expert_tensor_parallel_size"):
        (folder / name).mkdir(exist_ok=True)
        with megatron(folder / name, rank=rank, world=2, **{name: 2}):
            assert_like_stock(**{name: 2})
            for singleton in (False, True):
                assert_checkpoints_cross(folder / name, singleton, **{name: 2})


def test_expert_and_tensor_parallelism(tmp_path):
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path,), nprocs=2)
