"""Trains the last layers of a pretrained MoE as codes and under float32 AdamW, and exports the codes.

    python -m scripts.experiments.pretrained_codes [--model NAME_OR_FOLDER] [--layers 2] [--steps 12]

The earlier layers run once, unquantized, and the last ones become a model of their own with a frozen head.
It fails unless the codes gain nine tenths of what AdamW does, and the export has exactly their loss.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import moe_mx
from scripts.experiments.pretrained_lora import HELD_OUT, TRAINING, windows


@torch.no_grad()
def split(args: argparse.Namespace, tokens: Tensor, folder: Path) -> Tensor:
    """Saves the last layers as a model, and returns its `inputs_embeds`. One layer at a time is in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16, device_map=args.device)
    trunk, layers, norm = model.model, model.model.layers, model.model.norm
    trunk.layers, trunk.norm = layers[: -args.layers], torch.nn.Identity()
    for layer in trunk.layers:
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.to("meta") and None)
    hidden = trunk(inputs_embeds=trunk.embed_tokens(tokens).float(), use_cache=False).last_hidden_state
    trunk.layers, trunk.norm, model.config.num_hidden_layers = layers[-args.layers :], norm, args.layers
    model.save_pretrained(folder)
    return hidden / getattr(model.config, "embedding_multiplier", 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layers", type=int, default=2, help="that are trained")
    parser.add_argument("--steps", type=int, default=12, help="of one sequence each")
    parser.add_argument("--length", type=int, default=256, help="of a sequence; four are held out")
    parser.add_argument("--lr", type=float, default=1e-4, help="at the first step; it falls in a straight line")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    training, held_out = windows(tokenizer, TRAINING, args.length), windows(tokenizer, HELD_OUT, args.length)[:4]
    if not 0 < args.steps <= len(training):
        parser.error(f"--steps is {args.steps}, but must be between 1 and {len(training)}")
    tokens, options = torch.cat([training[: args.steps], held_out]).to(args.device), {"dtype": torch.float32}

    def loss_of(model: Any, rows: slice) -> Tensor:
        return model(inputs_embeds=hidden[rows], labels=tokens[rows], use_cache=False).loss

    @torch.no_grad()
    def score(title: str, model: Any) -> float:
        loss = loss_of(model, slice(args.steps, None)).item()
        print(f"{title:<20}{loss:.6f}", flush=True)
        return loss

    def tune(title: str, model: Any, make: Callable[..., torch.optim.Optimizer]) -> tuple[float, float]:
        model.requires_grad_(False).model.layers.requires_grad_()
        before, optimizer = score(f"{title}, before", model), make(model.model.layers.parameters(), args.lr)
        for step in range(args.steps):
            optimizer.param_groups[0]["lr"] = args.lr * (1 - step / args.steps)
            loss_of(model, slice(step, step + 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return before, score(f"{title}, after", model)

    with tempfile.TemporaryDirectory() as scratch:
        source, exported = Path(scratch, "source"), Path(scratch, "exported")
        hidden = split(args, tokens, source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, device_map=args.device, **options)
        start, end = tune("AdamW", model, functools.partial(torch.optim.AdamW, weight_decay=0.0, fused=True))
        options |= {"device_map": args.device, "config": moe_mx.Config(scales="shared")}
        model = moe_mx.load_pretrained(source, format="e4m3", trainable=True, **options)
        before, after = tune("codes", model, functools.partial(moe_mx.TileAdafactor, in_backward=True))
        moe_mx.export_pretrained(model, exported)
        served = score("exported", moe_mx.load_pretrained(exported, **options))
    return 0 if before - after > 0.9 * (start - end) > 0 and served == after else 1


if __name__ == "__main__":
    sys.exit(main())
