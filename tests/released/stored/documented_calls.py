"""Every Python sample of the 0.1.0 docs, word for word. It must keep running, so it is never edited."""

# ruff: noqa
# fmt: off

# README.md

import moe_mx
from transformers import MixtralConfig, MixtralForCausalLM

model = MixtralForCausalLM(MixtralConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2))
moe_mx.convert(model)  # the one line: parameters, checkpoints and your optimizer stay as they are

import torch

layer = moe_mx.MoE(hidden_size=256, intermediate_size=512, num_experts=8, top_k=2, balance="loss")
layer(torch.randn(4, 32, 256)).square().mean().backward()

x, w = torch.randn(100, 256), torch.randn(3, 256, 512)
y = moe_mx.grouped_mm(x, w, offs=torch.tensor([7, 7, 100], dtype=torch.int32))  # groups need no padding

# docs/api.md

import torch
import moe_mx

x = torch.randn(300, 160, dtype=torch.bfloat16, requires_grad=True)
w = torch.randn(3, 96, 160, dtype=torch.bfloat16, requires_grad=True)  # [E, out, in], like nn.Linear
offs = torch.tensor([44, 44, 300], dtype=torch.int32)
moe_mx.grouped_mm(x, w.mT, offs=offs).sum().backward()
assert not w.grad[1].any()  # the empty expert

layer = moe_mx.MoE(128, 64, 8, 2, score="sigmoid", shared_intermediate_size=64, balance="bias")
optimizer = torch.optim.AdamW(layer.parameters())
layer(torch.randn(4, 32, 128)).square().mean().backward()
optimizer.step()
assert layer.update_balance().sum() == 4 * 32 * 2

experts = moe_mx.Experts(4, 128, 64, use_main_grad=True, dtype=torch.bfloat16)
for parameter in experts.parameters():
    parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)

with moe_mx.reuse_weights():
    for hidden in torch.randn(3, 50, 128, dtype=torch.bfloat16):
        weights, index = torch.rand(50, 4).topk(2)
        experts(hidden, index, weights).sum().backward()
assert experts.down_proj.grad is None and experts.down_proj.main_grad.any()

scales = moe_mx.quantize(x).scales
assert moe_mx.to_blocked(scales, offs).shape == (300 + 3 * 128, 8)

# docs/formats.md

import torch
import moe_mx

x = torch.randn(64, 200)
q = moe_mx.quantize(x, dim=-1, format="e2m1")
assert (q.shape, q.data.shape, q.scales.shape) == ((64, 200), (64, 100), (64, 7))
values = q.dequantize(torch.bfloat16)

q.save("q.safetensors")
assert torch.equal(moe_mx.MXTensor.load("q.safetensors").dequantize(), q.dequantize())

w = torch.randn(2, 96, 200, dtype=torch.bfloat16)  # [E, N, K], as checkpoints store it
frozen = moe_mx.quantize(w, region="tile").mT  # [E, K, N]
tokens = x.bfloat16().requires_grad_()
y = moe_mx.grouped_mm(tokens, frozen, offs=torch.tensor([20, 64], dtype=torch.int32))
y.sum().backward()

y = moe_mx.scaled_mm(moe_mx.quantize(x), q, b_layout="NK", alpha=0.5)

# The layout of DeepSeek checkpoints.
a, weight = x.to(torch.float8_e4m3fn), torch.randn(300, 200).to(torch.float8_e4m3fn)
y = moe_mx.scaled_mm(a, weight, torch.rand(64, 2), torch.rand(3, 2), b_layout="NK")
assert y.shape == (64, 300)

# docs/integrations.md

import torch
import transformers

import moe_mx

sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**sizes, **moe, num_key_value_heads=4))

print(moe_mx.convert(model))

tokens = torch.randint(128, (2, 16))
model(tokens, labels=tokens).loss.backward()
assert "grouped_wgrad" in {choice.request.op for choice in moe_mx.kernels_used()}  # MXFP8 really ran

def choose(name, module):
    if ".layers.0." in name:
        return False
    return moe_mx.Config(wgrad="high") if ".layers.2." in name else True


report = moe_mx.convert(model, filter=choose, linears="*.shared_expert.*")
assert report.skipped["model.layers.0.mlp.experts"] == "the filter keeps it unquantized"
assert isinstance(model.model.layers[1].mlp.shared_expert.up_proj, moe_mx.Linear)

moe_mx.unconvert(model)

import moe_mx.integrations.transformers

model.save_pretrained("tiny-moe")
model = transformers.AutoModelForCausalLM.from_pretrained("tiny-moe", experts_implementation="moe_mx")

from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import ModuleSpec

from moe_mx.integrations.megatron import Experts

moe_spec = get_moe_module_spec(use_te=False, num_experts=8)
moe_spec.submodules.experts = ModuleSpec(Experts, params={"mx_config": moe_mx.Config()})  # params is optional

mlp = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
moe_mx.convert(mlp, linears="*")

x = torch.randn(8, 64)
assert torch.equal(mlp[0](x), moe_mx.linear(x, mlp[0].weight, mlp[0].bias))

# docs/numerics.md

import torch
import moe_mx

model = moe_mx.MoE(256, 128, 4, 2, config=moe_mx.Config(scales="shared"))
with moe_mx.probe(model) as report:
    model(torch.randn(512, 256, requires_grad=True)).square().mean().backward()

print(report)  # a table, with a row for each weight and product
figures = report.as_dict()  # flat, for wandb.log
assert figures["numerics/experts.down_proj/wgrad/snr_db"] > 25

# docs/torchao.md

import torch
import moe_mx

A = torch.randn(100, 64, dtype=torch.bfloat16, requires_grad=True)
B_t = torch.randn(2, 64, 96, dtype=torch.bfloat16, requires_grad=True)
offs = torch.tensor([37, 100], dtype=torch.int32)
moe_mx.grouped_mm(A, B_t, offs=offs, config=moe_mx.Config(scales="strict")).sum().backward()

_, data, _, scales = torch.ops.moe_mx.mxfp8_quantize(torch.randn(64, 96), False, True, 1, 32, "e4m3", "rceil")
assert (data.stride(), scales.shape) == ((1, 64), (96, 2))

# docs/parallel.md

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import moe_mx
from moe_mx import parallel

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
dist.init_process_group("nccl" if device == "cuda" else "gloo", **alone)

torch.manual_seed(0)  # every rank starts from the same weights
model = torch.nn.Sequential(*(moe_mx.MoE(128, 64, 8, 2, balance="bias", device=device) for _ in range(2)))

layout = parallel.Layout(device, ep=dist.get_world_size())
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model, model):  # each block, then the whole
    layout.fully_shard(module, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters())  # after sharding

torch.manual_seed(1 + dist.get_rank())  # and has its own tokens
for step in range(2):
    x = torch.randn(64, 128, device=device)
    (model(x) - x).square().mean().backward()
    parallel.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    for block in model:
        block.update_balance()

parallel.checkpoint.save("checkpoint", model, optimizer, {"step": 2})
assert parallel.checkpoint.load("checkpoint", model, optimizer) == {"step": 2}
if dist.get_rank() == 0:
    parallel.checkpoint.export("checkpoint", "model.safetensors")
dist.destroy_process_group()

# docs/kernels.md

import torch
import moe_mx

moe_mx.quantize(torch.randn(4, 64))
for choice in moe_mx.kernels_used():
    print(choice)  # the request, the kernel, and why each other one was passed over

for row in moe_mx.list_kernels("scaled_mm"):
    print(row.name, row.priority, row.archs, row.formats, row.needs, row.tags)

@moe_mx.register_kernel("scaled_mm", "my_float32", formats=["fp32"], needs=["no scales"], tags=["deterministic"])
def my_float32(a, b, alpha, bias, dtype):
    y = a.data @ b.data.T
    y = y if alpha is None else y * alpha
    return (y if bias is None else y + bias).to(dtype)


moe_mx.scaled_mm(torch.randn(4, 8), torch.randn(8, 2))
assert "my_float32" in [choice.kernel.name for choice in moe_mx.kernels_used()]
