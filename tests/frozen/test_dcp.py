"""torch's `dcp.load`, which writes into the tensors of a `state_dict` and tells no module."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import moe_mx
from tests.helpers import layer_problem
from tests.parallel.ranks import on_ranks, world_mesh
from tests.recipes.runs import python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def experts(kind):
    layer = moe_mx.Experts(4, 160, 96, config=moe_mx.Config("shared"))
    if kind != "floats":
        moe_mx.quantize_experts(layer, "e2m1" if kind in ("e2m1", "wide") else "e4m3")
    if kind == "wide":  # of the last expert, which one rank holds
        layer.down_proj_scales[3, 1:] -= 20
        layer.load_state_dict(layer.state_dict())
    if "float scales" in kind:  # as in published block FP8
        for scales in (layer.gate_up_proj_scales, layer.down_proj_scales):
            scales.data = ((scales - 127.0).exp2() * (1 + torch.rand(scales.shape))).view(torch.int32)
    if "trainable" in kind:
        moe_mx.quantize_experts(layer, trainable=True)
    return layer


def output(layer):
    torch.manual_seed(0)
    return layer(*layer_problem(40, 160, 1, 4, 2, "cpu", dtype=torch.float32)[1:4])


@pytest.mark.parametrize(
    ("saved", "loading"),
    [("wide", "e2m1"), ("e2m1", "wide"), ("float scales",) * 2, ("trainable",) * 2, ("trainable", "e4m3")],
)
def test_the_experts_compute_what_was_saved(saved, loading, tmp_path):
    first, second = experts(saved), experts(loading)
    dcp.save({"model": first.state_dict()}, checkpoint_id=tmp_path)
    dcp.load({"model": second.state_dict()}, checkpoint_id=tmp_path)
    assert torch.equal(output(second), output(first))


@on_ranks
def load_on_ranks(folder):
    torch.manual_seed(0)
    whole, sharded = experts("wide"), fully_shard(experts("e2m1"), mesh=world_mesh())
    dcp.save(whole.state_dict(), checkpoint_id=folder)
    dist.barrier()
    dcp.load(sharded.state_dict(), checkpoint_id=folder)
    assert torch.equal(output(sharded), output(whole))


def test_all_ranks_learn_of_a_wide_range(tmp_path):
    load_on_ranks(folder=tmp_path)


@pytest.mark.parametrize(
    ("saved", "loading"),
    [
        ("float scales", "e4m3"),
        ("e4m3", "float scales"),
        ("trainable under float scales", "trainable"),
        ("floats", "e4m3"),
        ("e4m3", "floats"),
    ],
)
def test_codes_and_scales_are_not_cast(saved, loading, tmp_path):
    layer = experts(loading)
    before, planner = output(layer), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.save({"model": experts(saved).state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"model\.gate_up_proj\w* is torch\.\w+ in the checkpoint and"):
        dcp.load({"model": layer.state_dict()}, checkpoint_id=tmp_path, planner=planner)
    assert torch.equal(output(layer), before)


def test_a_job_that_quantizes_nothing_takes_no_codes_for_floats(tmp_path):
    dcp.save(experts("e4m3").state_dict(), checkpoint_id=tmp_path)
    program = f"""
import moe_mx, torch.distributed.checkpoint as dcp
try:
    dcp.load(moe_mx.Experts(4, 160, 96).state_dict(), checkpoint_id={str(tmp_path)!r})
except dcp.CheckpointException as error:
    print(error)
"""
    assert "is torch.uint8 in the checkpoint and torch.float32 here" in python("-c", program).stdout


def test_floats_are_still_cast(tmp_path):
    first, second = experts("floats"), experts("floats").bfloat16()
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    dcp.load(second.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(second.down_proj, first.down_proj.bfloat16())
