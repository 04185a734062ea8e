"""`moe-mx export`: a Hugging Face MoE, and perhaps an adapter, as a checkpoint to serve."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from moe_mx.errors import UsageError
from moe_mx.integrations.checkpoints.api import export_pretrained, load_pretrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--out", required=True, type=Path, help="a new or empty folder")
    parser.add_argument("--format", choices=("e4m3", "e2m1"), default="e4m3", help="block FP8, or MXFP4 for gpt-oss")
    parser.add_argument("--adapter", type=Path, help="the folder of a PEFT adapter to merge")
    parser.add_argument(
        "--rounding",
        choices=("stochastic", "nearest"),
        default="stochastic",
        help="of the merged experts; nearest can round a small update away",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="holds the model")


def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    for name in ("tokenizer_config.json", "tokenizer.json"):
        if cached_file(model, name, _raise_exceptions_for_missing_entries=False):
            return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    return None


def _with_adapter(model: Any, folder: Path) -> Any:
    import peft

    try:
        model = peft.PeftModel(model, peft.PeftConfig.from_pretrained(str(folder)))
        result = model.load_adapter(str(folder), "default")
    except (RuntimeError, SafetensorError, TypeError, KeyError) as error:
        raise UsageError(f"the adapter in {folder} is damaged, or is not of this model: {error}") from error
    if strays := result.missing_keys + result.unexpected_keys:
        raise UsageError(f"the adapter in {folder} is not of this model: {strays[0]} is in only one of them")
    return model


def run(args: argparse.Namespace) -> int:
    for package in ("transformers", "accelerate", *["peft"] * bool(args.adapter)):
        if not importlib.util.find_spec(package):
            raise UsageError(f"this needs {package}: pip install {package}")
    from moe_mx.integrations.checkpoints.exporting import check_folder

    for name in ("adapter_config.json", "adapter_model.safetensors") if args.adapter else ():
        if not (args.adapter / name).is_file():
            raise UsageError(f"--adapter {args.adapter} has no {name}: it must be a folder that PEFT saved")
    try:
        device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--device {args.device} cannot be used: {error}") from error
    try:
        check_folder(args.out)
        model, tokenizer = load_pretrained(args.model, format=args.format, device_map=device), _tokenizer(args.model)
        merge: Any = bool(args.adapter) and (args.rounding == "nearest" or "stochastic")
        model = _with_adapter(model, args.adapter) if args.adapter else model
        print(export_pretrained(model, args.out, args.format, merge=merge, tokenizer=tokenizer))
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    return 0
