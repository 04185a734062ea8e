"""`load_pretrained(layout=...)` on four ranks, against one process that loads everything."""

import os
import re
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moe_mx
from moe_mx.integrations.checkpoints.shards import Shards
from moe_mx.parallel import Layout
from tests.helpers import assert_close
from tests.integrations.checkpoints.published import model_of, publish_mxfp4, read, write
from tests.integrations.checkpoints.writers import LAYOUTS, publish
from tests.parallel.ranks import launch, whole

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for name, published, sizes in [
        ("fp8", "block FP8", {"hidden": 160, "intermediate": 96}),
        ("nvfp4", "NVFP4 of ModelOpt", {"hidden": 64, "intermediate": 64}),
        ("six", "MXFP4 of DeepSeek", {"hidden": 512, "intermediate": 96, "num_experts": 6}),
        ("many", "MXFP8", {"num_experts": 32, "num_hidden_layers": 3, "head_dim": 8}),
        ("damaged", "block FP8", {}),
    ]:
        model, layout = model_of(**{"num_hidden_layers": 1} | sizes), LAYOUTS[published]
        publish(model, root / name, {r"\.experts\.": layout.weight}, layout.scheme)
    tensors = read(root / "six")
    tensors[f"{EXPERTS}.5.down_proj.scale"].view(torch.uint8)[200, 2] -= 20  # out of a tile's range
    write(root / "six", tensors)
    write(root / "damaged", read(root / "damaged") | {f"{EXPERTS}.3.up_proj.weight_scale_inv": torch.ones(1, 1) / 0})
    publish_mxfp4(root / "gpt_oss")
    return root


def gives_the_bits_of_one_process(source, layout, **options):
    model, one = (moe_mx.load_pretrained(source, layout=given, **options) for given in (layout, None))
    state, expected = model.state_dict(), one.state_dict()
    assert state.keys() == expected.keys() and model.moe_mx_load_report == one.moe_mx_load_report
    for key, x in state.items():
        assert isinstance(x, DTensor) == (".experts." in key), key
        assert x.dtype == expected[key].dtype and torch.equal(whole(x), expected[key]), key
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
    assert repr(moe_mx.convert(model)) == repr(moe_mx.convert(one))
    return model, one


def with_lora(model):
    import peft

    torch.manual_seed(1)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def trains_as_one_process(model, one, layout, how, tolerance):
    if how == "fully_shard":
        for block in model.get_decoder().layers:
            layout.fully_shard(block)
    wrapped = getattr(layout, how)(model)
    tokens = torch.randint(1, 100, (4, 1, 16), generator=torch.Generator().manual_seed(2))
    wrapped(input_ids=tokens[dist.get_rank()], labels=tokens[dist.get_rank()]).loss.backward()
    for batch in tokens:
        (one(input_ids=batch, labels=batch).loss / 4).backward()
    for ours, (name, theirs) in zip(model.parameters(), one.named_parameters(), strict=True):
        if theirs.requires_grad:
            assert_close(whole(ours.grad), theirs.grad, tolerance, name)


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made while it is on, whether or not their memory is touched."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and not func.is_view:
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def reads_and_holds_only_its_share(source, layout, bytes_a_weight, **options):
    with mock.patch.object(Shards, "read", autospec=True, side_effect=Shards.read) as reads, PeakBytes() as seen:
        moe_mx.load_pretrained(source, layout=layout, **options)
    numbers = {int(n) for call in reads.call_args_list for n in re.findall(r"experts\.(\d+)\.", call.args[1])}
    assert len(numbers) == 8 and sorted(whole_job(numbers)) == list(range(32))
    layer = 32 * 3 * 128 * 128 * bytes_a_weight
    assert 3 * layer / 4 <= seen.peak < 3 * layer / 4 + layer


def whole_job(items):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, items)
    return [item for of_rank in everyone for item in of_rank]


def on_each_rank(folder):
    warnings.simplefilter("ignore")
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a mode sees only its own thread
    layouts = {ep: Layout("cpu", ep, wire="bf16") for ep in (1, 2, 4)}
    for source, ep, how in [("fp8", 4, "fully_shard"), ("gpt_oss", 2, "ddp"), ("nvfp4", 1, "ddp"), ("six", 2, None)]:
        model, one = gives_the_bits_of_one_process(folder / source, layouts[ep])
        if how:
            trains_as_one_process(with_lora(model), with_lora(one), layouts[ep], how, 1e-3)
    for source, ep, how, format in [
        ("gpt_oss", 2, "fully_shard", None),
        ("fp8", 4, "ddp", "e4m3"),
        ("six/floats", 2, "fully_shard", "e4m3"),
    ]:
        model, one = gives_the_bits_of_one_process(folder / source, layouts[ep], format=format, trainable=True)
        trains_as_one_process(model, one, layouts[ep], how, 0.08)  # wgrad rounds other runs of tokens
    gives_the_bits_of_one_process(folder / "nvfp4" / "floats", layouts[4], format="e2m1")
    gives_the_bits_of_one_process(folder / "nvfp4" / "floats", Layout("cpu", 2, width=2), dtype=torch.bfloat16)
    reads_and_holds_only_its_share(folder / "many", layouts[2], 1)
    reads_and_holds_only_its_share(folder / "many", layouts[4], 2, format="e4m3", trainable=True)

    with pytest.raises(ValueError, match="have every rank call"):
        moe_mx.load_pretrained(folder / "fp8", layout=layouts[4]).save_pretrained(folder / "saved")
    with pytest.raises(ValueError, match=r"experts\.3\.up_proj\.weight_scale_inv .* not finite"):
        moe_mx.load_pretrained(folder / "damaged", layout=layouts[4])
    with pytest.raises(ValueError, match="6 experts do not divide among 4 ranks"):
        moe_mx.load_pretrained(folder / "six", layout=layouts[4])
    with pytest.raises(ValueError, match="device_map is 'auto'"):
        moe_mx.load_pretrained(folder / "fp8", layout=layouts[4], device_map="auto")


def test_each_rank_loads_its_share_and_trains(folder):
    pytest.importorskip("peft")
    launch(on_each_rank, 4, folder=folder)


def test_other_ways_to_shard_are_refused_with_the_one_that_works(folder):
    with pytest.raises(ValueError, match=r"takes no distributed_config.* Pass layout="):
        moe_mx.load_pretrained(folder / "fp8", distributed_config=transformers.distributed.DistributedConfig(tp_size=2))
    zero3 = mock.Mock(is_zero3=lambda: True)  # what `TrainingArguments(deepspeed=...)` leaves behind
    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", lambda: zero3):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"under ZeRO-3.* Pass layout="):
            moe_mx.load_pretrained(folder / "fp8")
    with pytest.raises(TypeError, match="layout is a int"):
        moe_mx.load_pretrained(folder / "fp8", layout=4)
