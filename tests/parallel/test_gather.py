"""FSDP2 gathering experts in MXFP8, against gathering floats."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import moe_mx
from moe_mx import Config, parallel
from moe_mx.nn.baseline import Bf16Experts
from tests.helpers import assert_same, gpu, layer_problem
from tests.parallel.ranks import Collectives, on_ranks, world_mesh

SHARED = Config(scales="shared")
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def blocks(hidden, intermediate, experts, device="cpu", config=SHARED, **options):
    model = nn.Sequential(*(moe_mx.MoE(hidden, intermediate, experts, 2, device=device) for _ in range(2)))
    for block in model:
        block.experts = moe_mx.Experts(experts, hidden, intermediate, config=config, device=device, **options)
    return model


def shard(model, layout, gather):
    for module in (*model, model):
        layout.fully_shard(module, gather=gather, mp_policy=BF16)
    return model


def train(model, forward=None, steps=2):
    """Each step's output and gradients, and at the end the weights and the optimizer's state."""
    weight = next(model.parameters())
    generator, optimizer = torch.Generator().manual_seed(dist.get_rank()), torch.optim.AdamW(model.parameters(), 0.01)
    results = []
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn(24, model[0].hidden_size, generator=generator).to(weight.device, torch.bfloat16)
        y = (forward or model)(x.requires_grad_())
        y.float().square().sum().backward()
        results += [y.detach(), x.grad, *(p.grad.to_local() for p in model.parameters())]
        optimizer.step()
    assert all(result.any() for result in results if result.numel())
    state = [*model.state_dict().values(), *(state["exp_avg"] for state in optimizer.state.values())]
    assert all(type(t.to_local()) is torch.Tensor for t in state)
    return results + [t.to_local() for t in state]


def gathered_bytes(seen):
    return sum(t.nbytes for t in seen.inputs("_allgather_base_", 1))


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (4, "cpu"), gpu(2, "cuda")])
@on_ranks
def test_it_gives_the_bits_of_gathered_floats_for_half_the_bytes(ranks, device):
    cases = [((160, 72, 4), {}, {"activation": "gpt_oss", "bias": True})]  # whole experts, partial tiles
    if ranks == 2:
        cases += [((256, 72, 3), {}, {})]  # gate_up_proj by columns, down_proj by rows
    else:
        cases += [((64, 64, 4), {"ep": 2}, {}), ((256, 64, 2), {"ep": 2}, {}), ((64, 256, 2), {"width": 2}, {})]
    for sizes, degrees, options in cases:
        model, layout, results, counts = blocks(*sizes, device, **options), parallel.Layout(device, **degrees), [], []
        for gather in ("floats", "mxfp8"):
            sharded = shard(copy.deepcopy(model), layout, gather)
            with Collectives() as seen:
                results.append(train(sharded))
            counts.append(gathered_bytes(seen))
        assert_same(*results)
        assert 0.5 * counts[0] < counts[1] <= 0.53 * counts[0], (sizes, counts)
    if device == "cuda":
        products = [c for c in moe_mx.kernels_used() if c.request.op in ("grouped_gemm", "quantize_weights")]
        assert {choice.kernel.backend for choice in products} == {"cuda"}


@on_ranks
def test_nothing_is_quantized_on_arrival():
    layer, x, index, weights, dy = layer_problem(20, 64, 32, 4, 2, "cpu", SHARED)
    parallel.gather_mxfp8(fully_shard(layer, mesh=world_mesh()))
    layer.unshard()
    moe_mx.kernels_used(reset=True)
    layer(x.requires_grad_(), index, weights).backward(dy)
    ran = {choice.request.op for choice in moe_mx.kernels_used()}
    assert "weights_gemm" in ran and "quantize_weights" not in ran
    layer.unshard()
    with pytest.raises(RuntimeError, match=r"cannot read expert weights that FSDP2 has gathered.*reshard"):
        layer.down_proj.sum()


@on_ranks
def test_stock_fsdp_from_the_meta_device_with_compiled_blocks(tmp_path):
    reference = blocks(64, 32, 4)
    parallel.checkpoint.save(tmp_path, reference)
    with torch.device("meta"):
        model = blocks(64, 32, 4, None)
    for each in (reference, model):
        for module in (*each, each):
            fully_shard(module, mesh=world_mesh(), mp_policy=BF16)
    parallel.gather_mxfp8(model)
    parallel.checkpoint.load(tmp_path, model.to_empty(device="cpu"))
    model[0].compile(backend="aot_eager")
    with Collectives() as seen, torch.no_grad():
        model[1].unshard()
    assert gathered_bytes(seen) < 0.53 * sum(p.numel() for p in model[1].parameters())
    model[1].reshard()
    assert_same(train(model), train(reference))


@pytest.mark.parametrize("ranks", [4])
@on_ranks
def test_hsdp_with_recomputation_and_the_generic_route(ranks):
    model = blocks(64, 32, 4, config=Config(scales="shared", wgrad="high"))
    layout = parallel.Layout(mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    results = []
    for gather in ("floats", "mxfp8"):
        sharded = shard(copy.deepcopy(model), layout, gather)
        results.append(train(sharded, lambda x, m=sharded: m(x) + checkpoint(m[0], -x, use_reentrant=False)))
    assert_same(*results)


@on_ranks
def test_it_says_why_it_cannot():
    def sharded(*sizes, kind=moe_mx.Experts, config=SHARED, **options):
        return fully_shard(kind(*sizes, config=config), mesh=world_mesh(), **options)

    used = sharded(4, 32, 32)
    used.unshard()
    used.reshard()
    for module, message in (
        (sharded(4, 32, 32, config=Config(scales="strict")), "its scales are strict"),
        (sharded(4, 32, 32, config=Config(scales="shared", weights="e2m1")), "has weights='e2m1'"),
        (sharded(4, 32, 32, offload_policy=CPUOffloadPolicy(pin_memory=False)), "offloads it to the CPU"),
        (sharded(3, 32, 32), r"cuts dimension 0 of \[3, 64, 32\] among 2 ranks"),
        (sharded(4, 32, 32, kind=Bf16Experts), "Bf16Experts has a forward of its own"),
        (moe_mx.Experts(4, 32, 32), "must come after fully_shard"),
        (used, "before the first forward"),
        (nn.Linear(2, 2), "Linear holds no routed experts"),
    ):
        with pytest.raises(ValueError, match=message):
            parallel.gather_mxfp8(module)
    with pytest.raises(ValueError, match=r"cuts dimension 1 of \[3, 64, 32\].*a multiple of 128 rows or columns"):
        parallel.Layout("cpu").fully_shard(moe_mx.Experts(3, 32, 32, config=SHARED), gather="mxfp8")
    with pytest.raises(ValueError, match="gather is 'fp8', but must be"):
        parallel.Layout("cpu").fully_shard(moe_mx.Experts(4, 32, 32), gather="fp8")
    parallel.gather_mxfp8(changed := sharded(4, 32, 32))
    changed.config = Config(scales="strict")
    with pytest.raises(ValueError, match="in MXFP8 any longer: its scales are strict"):
        changed.unshard()
