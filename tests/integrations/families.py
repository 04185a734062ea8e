"""Converts and trains a tiny random model of every MoE family in the installed transformers.

    python -m tests.integrations.families [--device cuda] [FAMILY ...]

A family passes if its expert gradients are close to eager's without being equal, and a few steps lower its loss.
Each line says how the family runs, and the last ones say which are unfused, and why.
"""

import argparse
import copy
import dataclasses
import importlib
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import moe_mx

VOCABULARY, HIDDEN = 128, 64
# Three e4m3 products in a row err by about 6%. Eager against itself gives 0, and an all-zero gradient 1.
LEAST_ERROR, MOST_ERROR = 0.01, 0.12

# Each family takes those of these that its config has.
TINY: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 96),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "dense_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "n_shared_experts"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "index_n_heads"), 2),
    **dict.fromkeys(("head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank", "index_head_dim"), 32),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 2),
    **dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "n_groups"), 4),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size", "mamba_head_dim"), 16),
    "vocab_size_per_layer_input": VOCABULARY,
}
EXTRA: dict[str, dict[str, Any]] = {
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots3_note": {"num_hidden_layers": 2},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [96, 32], "hidden_size": 256},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"head_dim": 128},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4_vl": {"qk_rope_head_dim": 64, "index_head_dim": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 96, "zero_expert_num": 2}
    | {"head_dim": 16},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "muse_spark": {"moe_hidden_size": HIDDEN},
    "qwen4_exp": {
        **dict.fromkeys(("indexer_n_heads", "indexer_compress_ratio"), 2),
        **{"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16},
    },
    "step3p7": {"sliding_window": 16},
    "zaya": {"num_experts_per_tok": 1},
}
# Families without a causal language model. The others are multimodal, and their text model holds the experts.
MODELS = {
    "diffusion_gemma": "DiffusionGemmaEncoderTextModel",
    "openai_privacy_filter": "OpenAIPrivacyFilterModel",
}


def families() -> list[str]:
    """Those that use the experts interface, and Llama 4."""
    files = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    users = {file.parent.name for file in files if "@use_experts_implementation" in file.read_text(encoding="utf-8")}
    return sorted(users | {"llama4"})


def model_class(family: str) -> Any:
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    own = {name: cls for name, cls in vars(module).items() if getattr(cls, "__module__", None) == module.__name__}
    endings = (MODELS[family],) if family in MODELS else ("ForCausalLM", "TextModel")
    return next(cls for ending in endings for name, cls in own.items() if name.endswith(ending))


def tiny_model(family: str, **overrides: Any) -> Any:
    """A float32 model with eager experts, whose weights and biases are large enough to exercise the activation."""
    cls = model_class(family)
    fields = {field.name for field in dataclasses.fields(cls.config_class)}
    sizes = {name: size for name, size in TINY.items() if name in fields}
    config = cls.config_class(**sizes | EXTRA.get(family, {}) | overrides)
    with torch.device("meta"):
        if (count := cls(config).num_parameters()) > 50_000_000:
            raise ValueError(f"the tiny {family} has {count:,} parameters: add its sizes to EXTRA")
    model = cls._from_config(config, experts_implementation="eager", dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if ".experts." in name and "norm" not in name:
            nn.init.normal_(parameter, std=HIDDEN**-0.5)
    return model.train()


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    output = model(input_ids=tokens, use_cache=False)
    logits = output.logits if "logits" in output else output.last_hidden_state @ model.get_input_embeddings().weight.T
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def errors_against_eager(model: Any, eager: Any, names: list[str], tokens: Tensor) -> dict[str, float]:
    """The relative error of each named module's output and expert gradients.

    Eager gets the very inputs and output gradient that the converted module saw, or routing would differ.
    """
    calls = {}
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda _, args, output, name=name: calls.update({name: (args, _first(output), _first(output).clone())})
        )
        for name in names
    ]
    loss = loss_of(model, tokens)
    for hook in hooks:
        hook.remove()
    pairs = {}
    for name, (args, output, value) in calls.items():
        ours, theirs = model.get_submodule(name), eager.get_submodule(name)
        expected = _first(theirs(*(arg.detach() for arg in args)))
        pairs[f"{name} output"] = value, expected
        ours, theirs = (dict(getattr(module, "experts", module).named_parameters()) for module in (ours, theirs))
        dy, *gradients = torch.autograd.grad(loss, [output, *ours.values()], retain_graph=True)
        wanted = torch.autograd.grad(expected, list(theirs.values()), dy)
        pairs |= {f"{name} {key}": pair for key, *pair in zip(ours, gradients, wanted, strict=True)}
    return {key: ((a.double() - b.double()).norm() / b.double().norm()).item() for key, (a, b) in pairs.items()}


def check(family: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> str:
    """Returns a line about the family, or raises."""
    torch.manual_seed(0)
    eager = tiny_model(family).to(device, dtype)
    model, tokens = copy.deepcopy(eager), torch.randint(1, VOCABULARY, (2, 32), device=device)
    report = moe_mx.convert(model)

    names = [name for name in report.converted if "vision" not in name]  # text never reaches an image's experts
    errors = errors_against_eager(model, eager, names, tokens)
    if len(errors) < 3 * len(names):
        raise AssertionError("a converted module was never called")
    for key, error in errors.items():
        # The last bias's gradient is a plain sum, with nothing quantized in it.
        if not (0 if key.endswith("down_proj_bias") else LEAST_ERROR) <= error < MOST_ERROR:
            raise AssertionError(f"{key} differs from eager's by {error:.2%}")

    # Only the experts learn, so that a falling loss is their doing.
    experts = [parameter for name, parameter in model.named_parameters() if ".experts." in name]
    optimizer, losses = torch.optim.Adam(experts, lr=3e-3), []
    for _ in range(5):
        model.zero_grad()
        losses.append(loss_of(model, tokens))
        losses[-1].backward()
        optimizer.step()
    if not losses[-1] < losses[0]:
        raise AssertionError(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    how = ", ".join(sorted(set(report.converted.values())))
    return f"{how}; worst error {max(errors.values()):.1%}; loss {losses[0]:.3f} -> {losses[-1]:.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a folder of transformers.models; default: all")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.families) - set(families()):
        parser.error(f"{', '.join(sorted(unknown))} must be one of {', '.join(families())}")
    transformers.logging.set_verbosity_error()
    chosen, failed, unfused = args.families or families(), 0, []
    for family in chosen:
        try:
            line = check(family, args.device)
            print(f"ok      {family:<24}{line}", flush=True)
            if "unfused" in line:
                unfused.append(f"  {family:<24}{line.partition('; worst')[0].partition('since ')[2]}")
        except Exception as error:
            failed += 1
            print(f"FAILED  {family:<24}{type(error).__name__}: {error}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} families pass with transformers {transformers.__version__}")
    print(f"{len(unfused)} of those are unfused", *unfused, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
