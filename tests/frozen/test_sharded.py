"""Quantized experts and their adapters on two ranks, against one process with all the tokens."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_mx
from moe_mx import parallel
from moe_mx.nn.frozen import frozen_of
from tests.helpers import assert_close, layer_problem
from tests.parallel.ranks import assert_same_gradients, my_rows, on_ranks, world_mesh


def quantized(kind):
    layer, *inputs = layer_problem(48, 160, 96, 4, 2, "cpu", dtype=torch.float32)
    moe_mx.quantize_experts(layer, "e2m1" if kind == "e2m1" else "e4m3")
    if kind == "float scales":
        for scales in (layer.gate_up_proj_scales, layer.down_proj_scales):
            scales.data = ((scales - 127.0).exp2() * (1 + torch.rand(scales.shape))).view(torch.int32)
    return layer, inputs


@pytest.mark.parametrize("how", ["fsdp", "fsdp in bf16", "expert_parallel"])
@on_ranks
def test_codes_are_sharded_and_give_the_same_results(how):
    for kind in ("e4m3", "float scales", "e2m1"):
        whole, inputs = quantized(kind)
        x, index, weights, dy = (t[my_rows([30, 18])] for t in inputs)
        layer = copy.deepcopy(whole)
        if how == "expert_parallel":
            moe_mx.expert_parallel(layer, world_mesh(), wire="bf16")
        elif how == "fsdp":
            fully_shard(layer, mesh=world_mesh())
        else:
            fully_shard(layer, mesh=world_mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            x, weights, dy = x.bfloat16(), weights.bfloat16(), dy.bfloat16()
        assert all(len(p.to_local()) == 2 and not p.is_floating_point() for p in layer.parameters())
        results = []
        for module in (layer, whole):
            leaf = x.clone().requires_grad_()
            y = module(leaf, index, weights)
            y.backward(dy)
            results.append((y, leaf.grad))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected, 1e-5, kind)


@on_ranks
def test_all_ranks_learn_of_a_wide_range_in_the_shard_of_one():
    layer, _ = quantized("e2m1")
    fully_shard(layer, mesh=world_mesh())
    state = {name: x.clone() for name, x in layer.state_dict().items()}
    if dist.get_rank():
        state["down_proj_scales"].to_local()[0, 0, 0] -= 20
    layer.load_state_dict(state)
    assert not frozen_of(layer).exact_in_tiles


@pytest.mark.parametrize("how", ["fsdp", "expert_parallel"])
@on_ranks
def test_lora_gets_the_gradients_of_one_process(how):
    from tests.frozen.test_lora import adapted

    whole, _ = adapted("e2m1", moe_mx.Config())
    _, *inputs = layer_problem(48, 160, 96, 4, 2, "cpu", dtype=torch.float32)
    model = copy.deepcopy(whole)
    if how == "fsdp":
        fully_shard(model, mesh=world_mesh())
    else:
        model = DistributedDataParallel(moe_mx.expert_parallel(model, world_mesh(), wire="bf16"))
    *mine, dy = (t[my_rows([30, 18])] for t in inputs)
    model(*mine).backward(dy)
    whole(*inputs[:3]).backward(inputs[3] / 2)
    assert_same_gradients(model, whole, 1e-4)


@on_ranks
def test_a_merge_into_shards_is_right_or_changes_nothing():
    from tests.frozen.test_lora import adapted

    _, *inputs, _ = layer_problem(48, 160, 96, 4, 2, "cpu", dtype=torch.float32)
    for format, shard in itertools.product((None, "e4m3", "e2m1"), (fully_shard, moe_mx.expert_parallel)):
        whole, values = adapted(format, moe_mx.Config("shared"))
        for w, value in () if format else zip((p for p in whole.parameters() if p.ndim == 3), values, strict=True):
            w.data.copy_(value)  # as if dequantized
        model = shard(copy.deepcopy(whole), mesh=world_mesh())
        if format or shard is not fully_shard:
            expected = copy.deepcopy(model)(*inputs) if shard is not fully_shard else whole(*inputs)
            with pytest.raises(ValueError, match=r"cannot be merged into these sharded experts.*export_pretrained"):
                model.merge_adapter()
        else:
            model.merge_adapter(), whole.merge_adapter()
            expected = whole(*inputs)
        assert_close(model(*inputs), expected, 1e-5)

    merged = fully_shard(adapted("e4m3", moe_mx.Config("shared"))[0].merge_and_unload(), mesh=world_mesh())
    with pytest.raises(ValueError, match="merged adapters"):
        parallel.gather_mxfp8(merged)


@on_ranks
def test_a_checkpoint_brings_the_range_of_its_codes(tmp_path):
    (saved, inputs), (loaded, _) = quantized("e2m1"), quantized("e2m1")
    saved.config = loaded.config = moe_mx.Config("shared")
    state = copy.deepcopy(saved.state_dict())
    state["down_proj_scales"][3, 1:] -= 20
    saved.load_state_dict(state)
    parallel.checkpoint.save(tmp_path, saved)
    parallel.checkpoint.load(tmp_path, [fully_shard(loaded, mesh=world_mesh())])
    assert torch.equal(loaded(*inputs[:3]), saved(*inputs[:3]))


@pytest.mark.parametrize("kinds", list(itertools.permutations(("e4m3", "float scales"))))
@pytest.mark.parametrize("trainable", [False, True])
def test_a_checkpoint_with_another_kind_of_scales_is_refused(kinds, trainable, tmp_path):
    (saved, _), (loaded, inputs) = map(quantized, kinds)
    for layer in (saved, loaded):
        moe_mx.quantize_experts(layer, trainable=trainable)
    before = loaded(*inputs[:3])
    parallel.checkpoint.save(tmp_path, saved)
    with pytest.raises(parallel.checkpoint.CheckpointError, match=r"gate_up_proj_scales is torch\.\w+ there and"):
        parallel.checkpoint.load(tmp_path, loaded)
    assert torch.equal(loaded(*inputs[:3]), before)
