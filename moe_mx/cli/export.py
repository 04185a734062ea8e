"""`moe-mx export`: a Hugging Face MoE, and perhaps an adapter, as a checkpoint to serve."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moe_mx.errors import UsageError, require
from moe_mx.formats.codes import REGIONS
from moe_mx.integrations.checkpoints.api import EXPORT_FORMATS, export_pretrained, load_pretrained
from moe_mx.integrations.checkpoints.shards import read_json

WEIGHTS = "adapter_model.safetensors"
OF_A_TEXT_MODEL = re.compile(r"base_model\.model\.(model\.(layers|embed_tokens|norm)|lm_head)\.")
EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)\.(token_adapter\.)?(base_layer\.)?weight$")
# With resized embeddings, PEFT saves what it trained of them a second time, under names that it does not read.
SAVED_TWICE = re.compile(r"\.(modules_to_save\.\w+|lm_head\.token_adapter\.trainable_tokens_delta)$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--out", required=True, type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        help="unquantized, block FP8, MXFP8 or MXFP4. By default bf16 with an adapter, and else what suits the model",
    )
    parser.add_argument("--adapter", type=Path, help="the folder of a PEFT adapter to merge")
    parser.add_argument(
        "--rounding",
        choices=("stochastic", "nearest"),
        help="of the experts. By default stochastic where an adapter is merged into codes, as nearest drops much of it",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="holds the model")


def _shapes(adapter: Path) -> dict[str, list[int]]:
    for name in ("adapter_config.json", WEIGHTS):
        if not (adapter / name).is_file():
            raise UsageError(f"--adapter {adapter} has no {name}: it must be a folder that PEFT saved")
    try:
        with safe_open(adapter / WEIGHTS, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except SafetensorError as error:
        raise UsageError(f"the adapter in {adapter} is damaged: {error}") from error


def _config_for(source: str, shapes: dict[str, list[int]]) -> Any:
    """That of the text model alone, if the adapter names its layers so. The export takes the rest from the files."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    text = config.get_text_config()
    alone = any(".layers." in key for key in shapes) and all(map(OF_A_TEXT_MODEL.match, shapes))
    if text is config or not alone or type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    text.dtype = text.dtype or config.dtype
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return text


def _with_adapter(model: Any, folder: Path, shapes: dict[str, list[int]]) -> Any:
    import peft
    import transformers

    if (generation := folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
    tokens = next((shape[0] for key, shape in shapes.items() if EMBEDDING.search(key)), None)
    if tokens not in (None, len(model.get_input_embeddings().weight)):
        model.resize_token_embeddings(tokens, mean_resizing=False)  # the adapter holds the new rows
    try:
        model = peft.PeftModel(model, peft.PeftConfig.from_pretrained(str(folder)))
        result = model.load_adapter(str(folder), "default")
    except RecursionError:
        raise
    except (RuntimeError, SafetensorError, TypeError, KeyError) as error:
        raise UsageError(f"the adapter in {folder} is damaged, or is not of this model: {error}") from error
    # An adapter of a model with towers may hold each tensor a second time, named for the text model alone.
    towers = model.config.get_text_config() is not model.config
    unexpected = [key for key in result.unexpected_keys if not (towers and OF_A_TEXT_MODEL.match(key))]
    if strays := result.missing_keys + [key for key in unexpected if not SAVED_TWICE.search(key)]:
        if (task := model.active_peft_config.task_type) not in (None, "CAUSAL_LM"):
            raise UsageError(
                f"the adapter in {folder} is for the task {task}, and its {strays[0]} does not fit --model, which is a "
                f"{type(model.get_base_model()).__name__}. Load the model with the class that you trained, attach the "
                "adapter with peft.PeftModel.from_pretrained, and call moe_mx.export_pretrained with merge=True"
            )
        raise UsageError(f"the adapter in {folder} is not of this model: {strays[0]} is in only one of them")
    return model


def _export(args: argparse.Namespace, device: torch.device) -> None:
    shapes = _shapes(args.adapter) if args.adapter else {}
    format: Any = args.format or ("bf16" if args.adapter else None)
    stochastic = args.rounding == "stochastic" or (args.rounding is None and args.adapter and format != "bf16")
    codes = format if args.adapter and format in REGIONS else None  # as `finetune --lora` holds a base of floats
    config = _config_for(args.model, shapes) if args.adapter else None
    model = load_pretrained(args.model, format=codes, device_map=device, config=config)
    model = _with_adapter(model, args.adapter, shapes) if args.adapter else model
    model.requires_grad_(False)  # these floats are a result, and not masters whose codes are being trained
    merge: Any = "stochastic" if stochastic else True
    print(export_pretrained(model, args.out, format, merge=merge, tokenizer=args.adapter))


def run(args: argparse.Namespace) -> int:
    require("this", "transformers", "accelerate", *["peft"] * bool(args.adapter))
    from moe_mx.integrations.checkpoints.writing.folder import check_folder

    try:
        device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"--device {args.device} cannot be used: {error}") from error
    try:
        check_folder(args.out)
        _export(args, device)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    except torch.OutOfMemoryError:
        raise UsageError(f"the model does not fit on --device {args.device}: pass --device cpu") from None
    except RecursionError:
        folders = " or ".join(map(str, filter(None, (args.model, args.adapter))))
        raise UsageError(f"config.json, or another JSON file of {folders}, is nested too deeply to be read") from None
    return 0
