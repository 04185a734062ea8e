from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import moe_mx
from scripts.experiments import scaling
from tests.helpers import layer_problem
from tests.parallel.ranks import Collectives, bytes_sent, on_ranks, world_mesh


def test_the_pages_show_what_the_script_computes():
    pages = "performance.md", "parallel.md", "parallel.md"
    for table, page in zip(scaling.tables(scaling.Links()), pages, strict=True):
        assert table in (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("ep", [1, 8, 64])
def test_copies_match_random_routing(ep):
    owners = torch.rand(4000, 64).topk(8).indices // (64 // ep)
    assert scaling.copies(64, 8, ep) == pytest.approx(sum(len(set(row)) for row in owners.tolist()) / 4000, rel=0.01)


@on_ranks
def test_the_modelled_bytes_are_those_sent():
    for wire in ("mxfp8", "bf16"):
        layer, x, index, weights, dy = layer_problem(10, 96, 8, 4, 4, "cpu")
        moe_mx.expert_parallel(layer, world_mesh(), wire=wire)
        with bytes_sent() as sent:
            layer(x.requires_grad_(), index, weights.requires_grad_()).backward(dy)
        assert sum(sent) == 10 * 2 * scaling.bytes_of_a_copy(96, 4, wire == "mxfp8")


@on_ranks
def test_the_modelled_bytes_of_fsdp_are_those_sent():
    for quantized in (False, True):
        layer, x, index, weights, dy = layer_problem(4, 128, 128, 2, 1, "cpu", moe_mx.Config(scales="shared"))
        fully_shard(layer, mesh=world_mesh(), reshard_after_forward=True)
        if quantized:
            moe_mx.parallel.gather_mxfp8(layer)
        with Collectives() as seen:
            layer(x, index, weights).backward(dy)
        # Of two ranks, each sends its shard in a gather, and the other's half in a reduction.
        sent = sum(t.nbytes for t in seen.inputs("_allgather_base_", 1))
        sent += sum(t.nbytes // 2 for t in seen.inputs("_reduce_scatter_base_", 1))
        assert sent == scaling.fsdp_bytes(2 * 3 * 128 * 128, 2, quantized)
