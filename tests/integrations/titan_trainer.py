"""Runs torchtitan 0.3's own `Trainer` on CPU ranks, with a tiny model and made-up text."""

import collections
import contextlib
import json
import random
import sys
import types
from unittest import mock

import datasets
import tokenizers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.attention.flex_attention import create_block_mask
from torchtitan.config import ConfigManager
from torchtitan.distributed import utils as distributed_utils
from torchtitan.models import qwen3
from torchtitan.models.common import attention

import moe_mx


class HostAsDevice:
    """What the trainer asks of `torch.cuda`."""

    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "current_device": 0,
            "get_device_properties": types.SimpleNamespace(total_memory=1 << 34),
            "memory_stats": collections.defaultdict(int),
        }
        return lambda *args, **kwargs: answers.get(name)


def use_the_host_as_the_device():
    """For the rest of the process. Many of torchtitan's modules hold a copy of these names."""
    stand_ins = {"device_type": "cpu", "device_module": HostAsDevice(), "get_local_device": lambda: torch.device("cpu")}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            vars(module).update({key: value for key, value in stand_ins.items() if key in vars(module)})


def write_inputs(folder):
    """A tokenizer, and sentences that count upwards, which a few steps begin to learn."""
    words = ["<eos>", *map(str, range(63))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))
    (folder / "text").mkdir()
    starts = random.Random(0).choices(range(63), k=64)
    lines = (json.dumps({"text": " ".join(str((start + i) % 63) for i in range(40))}) for start in starts)
    (folder / "text" / "train.jsonl").write_text("\n".join(lines))


def tiny_qwen3(attn_backend, moe_comm_backend="standard"):
    config = qwen3._debugmodel_moe(attn_backend, moe_comm_backend)
    rope = qwen3.CosSinRoPE.Config(dim=128, max_seq_len=256, theta=1e6)
    sizes = {"dim": config.dim, "n_heads": 2, "n_kv_heads": 2, "head_dim": 128, "moe_hidden_dim": 64}
    config.layers = qwen3._build_qwen3_moe_layers(
        n_layers=2, num_experts=4, top_k=2, attn_backend=attn_backend, moe_comm_backend="standard", rope=rope, **sizes
    )
    return config


def plain_attention(q, k, v, scale=None, enable_gqa=False, **_):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa), None


@contextlib.contextmanager
def on_the_cpu():
    """Flex attention has no backward there, and gloo no sum with a factor. The ranks have their process group."""
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    with (
        mock.patch.object(attention.FlexAttention, "_compiled_flex_attn", staticmethod(plain_attention)),
        mock.patch.object(attention, "_compiled_create_block_mask", create_block_mask),
        mock.patch.object(FSDPModule, "set_gradient_divide_factor", set_factor_and_sum),
        mock.patch.object(distributed_utils, "set_pg_timeouts"),
        mock.patch.object(distributed_utils, "init_distributed", return_value=dist.get_world_size()),
        mock.patch.dict(qwen3.qwen3_configs, debugmodel_moe=tiny_qwen3),
        mock.patch.dict("os.environ", LOCAL_RANK="0", RANK=str(dist.get_rank()), HF_HUB_OFFLINE="1"),
    ):
        yield


def build(folder, arguments):
    common = f"""--module qwen3 --config qwen3_moe_debug --hf_assets_path {folder} --dump_folder {folder}/out
        --dataloader.dataset_path {folder}/text --training.steps 5 --training.seq_len 32 --training.local_batch_size 2
        --debug.seed 0 --training.disable_cuda_graphs --checkpoint.enable"""
    torch.compiler.reset()
    _clear_sharding_prop_cache()  # which holds the meshes of an earlier run
    return ConfigManager().parse_args([*common.split(), *arguments.split()]).build()


def prepare(folder):
    """Writes what every run starts from, with a checkpoint of the stock model's first weights."""
    use_the_host_as_the_device()
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    if dist.get_rank() == 0:
        write_inputs(folder)
    dist.barrier()
    with on_the_cpu():
        trainer = build(folder, "--checkpoint.folder first")
        trainer.checkpointer.save(curr_step=0, last_step=True)
        trainer.close()


def train(folder, arguments):
    """Returns each step's loss and gradient norm, and the kernel operations that ran."""
    moe_mx.kernels_used(reset=True)
    start = f"--checkpoint.load_only --checkpoint.initial_load_path {folder}/out/first/step-0"
    with on_the_cpu():
        trainer = build(folder, f"{start} {arguments}")
        with mock.patch.object(trainer.metrics_processor, "log") as log:
            trainer.train()
        trainer.close()
    steps = torch.tensor([(float(call.args[1]), call.args[3]) for call in log.call_args_list])
    return *steps.T, {choice.request.op for choice in moe_mx.kernels_used()}
