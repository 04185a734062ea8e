"""Tunes LoRA on a pretrained MoE's quantized experts, exports it, and follows the held-out loss all the way.

    python -m scripts.experiments.pretrained_lora [--model NAME_OR_FOLDER] [--steps 12] [--length 256]

It fails unless tuning lowers the loss, and the export with stochastic rounding keeps nine tenths of that gain.
"""

import argparse
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import moe_mx

# Prose from the Python Language Reference (Python Software Foundation), which comes with every Python.
TRAINING = ("types", "customization", "compound", "calls", "comparisons", "assignment", "import", "string-methods")
HELD_OUT = ("objects", "debugger")


def windows(tokenizer: Any, names: tuple[str, ...], length: int) -> Tensor:
    """Runs of tokens that take each text in turn."""
    texts = [tokenizer(topics[name], return_tensors="pt").input_ids[0] for name in names]
    starts = range(0, max(map(len, texts)), length)
    return torch.stack([text[at : at + length] for at in starts for text in texts if at + length <= len(text)])


def loss_of(model: Any, tokens: Tensor) -> Tensor:
    tokens = tokens.to(model.device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=12, help="of one sequence each")
    parser.add_argument("--length", type=int, default=256, help="of a sequence; four are held out")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    training, held_out = windows(tokenizer, TRAINING, args.length), windows(tokenizer, HELD_OUT, args.length)[:4]
    if not 0 < args.steps <= len(training):
        parser.error(f"--steps is {args.steps}, but must be between 1 and {len(training)}")
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16  # many CPUs emulate bfloat16, very slowly
    options = {"dtype": dtype, "device_map": args.device, "config": moe_mx.Config(scales="shared")}

    def score(title: str, model: Any) -> float:
        with torch.no_grad():
            loss = loss_of(model, held_out).item()
        print(f"{title:<22}{loss:.4f}", flush=True)
        return loss

    torch.manual_seed(0)
    model = moe_mx.load_pretrained(args.model, format="e4m3", **options)
    before = score("quantized", model)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets)
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr, weight_decay=0)
    for step, tokens in enumerate(training[: args.steps].split(1)):
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  step {step + 1}: {loss.item():.4f}", flush=True)
    del optimizer
    gain = before - score("with LoRA", model)

    kept = {}
    for rounding, merge in (("stochastic", "stochastic"), ("nearest", True)):
        with tempfile.TemporaryDirectory() as folder:
            print(moe_mx.export_pretrained(model, folder, "mxfp8", merge=merge))
            kept[rounding] = before - score(f"exported, {rounding}", moe_mx.load_pretrained(folder, **options))
    return 0 if gain > 0 and kept["stochastic"] > 0.9 * gain else 1


if __name__ == "__main__":
    sys.exit(main())
