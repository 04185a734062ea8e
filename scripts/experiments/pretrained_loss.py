"""Compares a pretrained MoE's loss on English text before and after `convert`, in both scale modes.

    python -m scripts.experiments.pretrained_loss [--model NAME_OR_FOLDER] [--text FILE]

It fails if a mode moves the loss by 0.5% or more, or not at all.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import moe_mx

LIMIT = 0.005
WINDOW = 1024
# Prose from the Python Language Reference (Python Software Foundation), which comes with every Python.
TOPICS = ("objects", "execmodel", "types")


@torch.no_grad()
def mean_loss(model: Any, windows: Tensor, title: str) -> float:
    rows = tqdm(windows.split(1), title, leave=False, disable=None)
    return sum(model(input_ids=row, labels=row, use_cache=False).loss.item() for row in rows) / len(windows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: part of the Python Language Reference")
    parser.add_argument("--windows", type=int, default=4, help=f"how many runs of {WINDOW} tokens to score")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.windows < 1:
        parser.error(f"--windows is {args.windows}, but must be at least 1")
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else " ".join(topics[name] for name in TOPICS)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < args.windows * WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, but {args.windows} windows need {args.windows * WINDOW}")
    windows = tokens[: args.windows * WINDOW].view(-1, WINDOW).to(args.device)
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16  # many CPUs emulate bfloat16, very slowly
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_safetensors=True)
    model.to(args.device)

    print(f"{args.model} on {args.device} in {dtype}, {windows.numel()} tokens")
    unquantized = mean_loss(model, windows, "unquantized")
    print(f"unquantized  {unquantized:.4f}", flush=True)
    changes = []
    for scales in ("strict", "shared"):
        moe_mx.convert(model, moe_mx.Config(scales=scales))
        loss = mean_loss(model, windows, scales)
        changes.append(loss / unquantized - 1)
        print(f"{scales:<13}{loss:.4f}  {changes[-1]:+.2%}", flush=True)
    return 0 if all(0 < abs(change) < LIMIT for change in changes) else 1


if __name__ == "__main__":
    sys.exit(main())
