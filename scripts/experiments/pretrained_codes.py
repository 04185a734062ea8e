"""Trains the last layers of a pretrained MoE as codes and under float32 AdamW, and exports the codes.

    python -m scripts.experiments.pretrained_codes [--model NAME_OR_FOLDER] [--layers 2] [--steps 6]

It learns the answers of scripts/examples/docstring_chats.py.
The earlier layers run once, unquantized, and the last ones become a model of their own with a frozen head.
It fails unless the codes gain nine tenths of what AdamW does, and the export has exactly their loss.
"""

import argparse
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import moe_mx
from scripts.examples.docstring_chats import HELD_OUT, chats


def encoded(tokenizer: Any, records: list[Any]) -> tuple[Tensor, Tensor]:
    """Tokens, padded on the right, and labels for the answers."""
    rows, labels = [], []
    for turns in (record["messages"] for record in records):
        prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, return_dict=True)["input_ids"]
        answer = [*tokenizer(turns[-1]["content"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        rows.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    return pad_sequence(rows, True), pad_sequence(labels, True, -100)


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
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4, help="chats in a step")
    parser.add_argument("--lr", type=float, default=1e-4, help="at the first step; it falls in a straight line")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    random.Random(0).shuffle(records := list(chats()))
    if not 0 < (count := args.steps * args.batch) <= len(records) - HELD_OUT:
        parser.error(f"--steps times --batch is {count}, but must be between 1 and {len(records) - HELD_OUT}")
    tokens, labels = (x.to(args.device) for x in encoded(tokenizer, records[: HELD_OUT + count]))
    options = {"dtype": torch.float32}

    def loss_of(model: Any, rows: slice) -> Tensor:
        return model(inputs_embeds=hidden[rows], labels=labels[rows], use_cache=False).loss

    @torch.no_grad()
    def score(title: str, model: Any) -> float:
        loss = loss_of(model, slice(HELD_OUT)).item()
        print(f"{title:<20}{loss:.6f}", flush=True)
        return loss

    def tune(title: str, model: Any, make: Callable[..., torch.optim.Optimizer]) -> tuple[float, float]:
        model.requires_grad_(False).model.layers.requires_grad_()
        before, optimizer = score(f"{title}, before", model), make(model.model.layers.parameters(), args.lr)
        for step in range(args.steps):
            optimizer.param_groups[0]["lr"] = args.lr * (1 - step / args.steps)
            loss_of(model, slice(first := HELD_OUT + step * args.batch, first + args.batch)).backward()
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
        moe_mx.export_pretrained(model, exported, "mxfp8")  # block FP8 has no layout for stacked experts
        served = score("exported", moe_mx.load_pretrained(exported, **options))
    return 0 if before - after > 0.9 * (start - end) > 0 and served == after else 1


if __name__ == "__main__":
    sys.exit(main())
