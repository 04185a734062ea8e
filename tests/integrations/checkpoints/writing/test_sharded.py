"""Exports of a model on four ranks, against those of one process."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_mx
from moe_mx.parallel import Layout
from tests.frozen.test_lora import lora, randomized
from tests.integrations.checkpoints.published import model_of, read
from tests.integrations.checkpoints.writing.reading import config_of
from tests.integrations.checkpoints.writing.test_stream import assert_same_tensors
from tests.integrations.models import EXPERTS, logits
from tests.parallel.ranks import launch


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it took at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in op._schema.returns) and "c10d" not in op.namespace:
            storages = (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
            self.alive |= {StorageWeakRef(storage): storage.nbytes() for storage in storages}
            self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


def sharded(model, layout, **options):
    model = copy.deepcopy(model)
    for block in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
        layout.fully_shard(block, **options)
    return layout.fully_shard(model, **options)


def assert_exports_alike(model, whole, folder, format, **options):
    moe_mx.export_pretrained(model, folder / "sharded", format, **options)
    assert (folder / "sharded/config.json").is_file()
    if dist.get_rank() == 1:
        moe_mx.export_pretrained(whole, folder / "whole", format, **options)
        assert_same_tensors(read(folder / "sharded"), read(folder / "whole"))
        assert config_of(folder / "sharded") == config_of(folder / "whole")


def every_layout(folder):
    layout = Layout("cpu", ep=2)
    whole = model_of("mixtral", tie_word_embeddings=True)
    moe_mx.quantize_experts(whole)
    whole = randomized(get_peft_model(whole, lora(modules=["q_proj"], modules_to_save=["input_layernorm"])))
    model = sharded(whole, layout)
    assert_exports_alike(model, whole, folder / "merged", None, merge=True)
    assert_exports_alike(model, whole, folder / "codes", "e4m3", merge="stochastic")
    ours, theirs = (dict(moe_mx.export_tensors(m, "mxfp8", merge=False)) for m in (model, whole))
    assert_same_tensors(ours, theirs)

    whole = model_of(hidden=256)
    moe_mx.quantize_experts(whole, trainable=True)
    assert_exports_alike(sharded(whole, layout), whole, folder / "trainable", None)

    whole = model_of("gpt_oss", 64, 32)
    moe_mx.convert(whole)
    model = sharded(whole, layout, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    logits(model)  # which leaves the outermost parameters gathered, in bfloat16
    assert_exports_alike(model, whole, folder / "gpt-oss", "e2m1")

    whole = model_of()
    moe_mx.convert(whole, moe_mx.Config("shared"))
    assert_exports_alike(sharded(whole, layout, gather="mxfp8"), whole, folder / "gathered", "bf16")
    model = Layout("cpu", ep=2, width=2).ddp(copy.deepcopy(whole))
    assert_exports_alike(model, whole, folder / "by width", "e4m3")

    with pytest.raises(OSError, match="overwrites nothing"):
        moe_mx.export_pretrained(model, folder / "by width")
    full = mock.patch("moe_mx.integrations.checkpoints.writing.files.save_file", side_effect=OSError("no space"))
    with full, pytest.raises(OSError, match="no space"):  # on rank 0 alone, with tensors still to be gathered
        moe_mx.export_pretrained(model, folder / "failed/out")
    assert not (folder / "failed/out").exists()

    whole = model_of(num_experts=32, num_hidden_layers=1)
    moe_mx.quantize_experts(whole)
    layer = sum(x.nbytes for x in whole.get_submodule(EXPERTS[0]).parameters())
    model = sharded(randomized(get_peft_model(whole, lora(1))), layout)
    with Peak() as peak:
        moe_mx.export_pretrained(model, folder / "measured", merge=True)
    assert layer / 64 < peak.bytes < layer


def test_ranks_write_the_bits_of_one_process_and_hold_less_than_a_layer_more(tmp_path):
    launch(every_layout, 4, folder=tmp_path)


def lose_a_rank(folder):
    model = sharded(model_of(), Layout("cpu", ep=2))
    if dist.get_rank() == 1:
        all_reduce = dist.all_reduce
        dist.all_reduce = lambda *args: os._exit(9) if list(folder.rglob("model.0")) else all_reduce(*args)
    moe_mx.export_pretrained(model, folder / "out", "bf16")


def test_a_rank_that_dies_leaves_no_folder_that_looks_finished(tmp_path):
    with pytest.raises(AssertionError, match=r"exit codes \[.*, 9\]"):
        launch(lose_a_rank, 2, folder=tmp_path)
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))
