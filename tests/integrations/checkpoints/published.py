"""Writes small checkpoints in the published layouts, with none of the library's code, and keeps their exact values."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.integrations.families import tiny_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def model_of(family="qwen3_moe", hidden=128, intermediate=128, **options):
    size = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": intermediate}
    return tiny_model(family, **{"num_hidden_layers": 2, "hidden_size": hidden} | size | options).eval()


def block_fp8(w, scales):
    """Returns e4m3 codes, the scales as a file holds them, and the values in float64."""
    rows, depth = w.shape
    amax = F.max_pool2d(w.abs()[None], 128, ceil_mode=True)[0].double()
    wanted = amax / 448 * (1 + 3 * torch.rand(amax.shape))  # so that no two blocks have the same
    exponent = wanted.log2().ceil()
    stored = {"float32": wanted.float(), "bfloat16": wanted.bfloat16(), "ue8m0": (exponent + 127).byte()}[scales]
    factor = exponent.exp2() if scales == "ue8m0" else stored.double()
    factor = torch.kron(factor, torch.ones(128, 128, dtype=torch.float64))[:rows, :depth]
    codes = (w / factor).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, stored, codes.double() * factor


def mxfp4(experts, rows, depth, spread):
    """Random blocks and scales, and their values in float64 [E, rows, depth]."""
    nibbles = torch.randint(16, (experts, rows, depth // 32, 32))
    scales = 121 - torch.randint(spread + 1, (experts, rows, depth // 32))
    values = E2M1[nibbles] * (scales[..., None] - 127).double().exp2()
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte(), scales.byte(), values.flatten(2)


def read(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def write(folder, tensors, scheme=None, shards=3):
    """Deals the tensors out in turn, so a weight and its scales are in different shards."""
    tensors = {key: x.clone() for key, x in tensors.items()}
    for file in folder.glob("*.safetensors"):
        file.unlink()
    where = {key: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, key in enumerate(sorted(tensors))}
    for name in set(where.values()):
        save_file({key: x for key, x in tensors.items() if where[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    if scheme:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


def publish_fp8(folder, scales="float32", **sizes):
    """A Qwen3. Returns the values of its quantized weights, under the names and in the shapes that the model has."""
    model_of(**sizes).save_pretrained(folder)
    tensors, values = read(folder), {}
    for key in [key for key in sorted(tensors) if key.endswith("_proj.weight")]:
        tensors[key], tensors[key + "_scale_inv"], values[key] = block_fp8(tensors[key], scales)
    write(folder, tensors, FP8 | ({"scale_fmt": "ue8m0"} if scales == "ue8m0" else {}))
    for path in {match[0] for key in values if (match := re.match(r".*\.experts", key))}:
        gate, up, down = (
            torch.stack([values.pop(f"{path}.{e}.{name}_proj.weight") for e in range(4)])
            for name in ("gate", "up", "down")
        )
        values |= {f"{path}.gate_up_proj": torch.cat([gate, up], 1), f"{path}.down_proj": down}
    return values


def publish_mxfp4(folder, spread=3, hidden=160, intermediate=96):
    """A gpt-oss, whose blocks' scales lie within 2^spread. Returns its experts' values, [E, out, in]."""
    model_of("gpt_oss", hidden, intermediate).save_pretrained(folder)
    tensors, values = read(folder), {}
    for key in [key for key in sorted(tensors) if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        tensors[key + "_blocks"], tensors[key + "_scales"], values[key] = mxfp4(*tensors.pop(key).mT.shape, spread)
    write(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return values


def held_values(module, name):
    """What a quantized module's bytes mean, in float64, with any padding."""
    codes, scales = (getattr(module, name + end).detach().cpu() for end in ("", "_scales"))
    factors = scales.view(torch.float32).double() if scales.dtype == torch.int32 else (scales.double() - 127).exp2()
    if scales.shape[1] == codes.shape[1]:
        values = E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(2).long()]
        return values * factors.repeat_interleave(32, 2)
    factors = factors.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : codes.shape[1], : codes.shape[2]]
    return codes.view(torch.float8_e4m3fn).double() * factors
