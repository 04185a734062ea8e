"""`load_pretrained`, `export_pretrained` and `export_tensors`. They import transformers only when they are called."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor, nn

from moe_mx import checks
from moe_mx.formats.codes import REGIONS, Format

if TYPE_CHECKING:
    from moe_mx.integrations.checkpoints.writing.report import ExportReport
    from moe_mx.parallel import Layout

ExportFormat = Literal["bf16", "e4m3", "mxfp8", "e2m1"]
Merge = bool | Literal["stochastic"] | None
EXPORT_FORMATS, MERGES = get_args(ExportFormat), (None, False, True, "stochastic")


def load_pretrained(
    source: str | os.PathLike[str],
    *,
    format: Format | None = None,
    trainable: bool = False,
    layout: "Layout | None" = None,
    **options: Any,
) -> Any:
    """A converted transformers model, from a folder or a name on the Hub. It runs no code from the checkpoint.

    Quantized experts become frozen codes, and other quantized weights floats. `model.moe_mx_load_report` names the
    layouts that were read, and gives the error of those that had to be rounded.

    format: quantizes experts that are published as floats while they are read, as `quantize_experts` would.
    trainable: with format="e4m3", all experts become trainable codes, for `TileAdafactor`. With no format, floats.
    layout: each of its ranks makes this call, and reads only its share of the experts. All other weights are whole,
        so go on with `layout.fully_shard` or `layout.ddp`.
    options: those of `from_pretrained`, such as `dtype` and `device_map`. `config` may be a `moe_mx.Config`.
    """
    checks.check_choice("format", format, (None, *REGIONS))
    checks.check_choice("trainable", trainable, (True, False))
    if trainable and format == "e2m1":
        raise ValueError("format is 'e2m1', but with trainable=True it must be 'e4m3' for codes, or None for floats")
    for name in ("quantization_config", "state_dict", "variant", "gguf_file"):
        if name in options:
            raise TypeError(f"load_pretrained takes no {name}: it reads model.safetensors or its shards itself")
    from moe_mx.integrations.checkpoints.loading import load

    return load(os.fspath(source), format, trainable, layout, options)


def export_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: ExportFormat | None = None,
    *,
    merge: Merge = None,
    tokenizer: Any = None,
) -> "ExportReport":
    """Writes a transformers model, with or without adapters, as a checkpoint to serve. The model is left as it is.

    The export also gets what the checkpoint in `model.name_or_path` holds beside the model: its tokenizer, templates
    and processor, and the tensors that transformers did not load. Every rank of a sharded model makes this call.

    folder: must be new or empty. It appears whole or not at all.
    format: of the experts. "e4m3" is block FP8, "mxfp8" MXFP8 and "e2m1" MXFP4, and all other weights stay floats.
        "bf16" is an unquantized checkpoint. By default it is the smallest that holds what was trained.
    merge: a model with adapters needs it. True adds the active ones to the weights, and rounds to nearest. "stochastic"
        rounds up or down at random, with a fixed seed, which keeps any update on average. False leaves them out.
    tokenizer: a tokenizer, a processor or a folder with one, in place of the checkpoint's.
    """
    checks.check_choice("format", format, (None, *EXPORT_FORMATS))
    checks.check_choice("merge", merge, MERGES)
    from moe_mx.integrations.checkpoints.writing.folder import export

    return export(model, folder, format, merge, tokenizer)


def export_tensors(model: nn.Module, format: ExportFormat, *, merge: Merge = None) -> Iterator[tuple[str, Tensor]]:
    """Yields the (name, tensor) pairs that `export_pretrained` writes, as a server's `load_weights` takes them.

    They are whole, on the model's device, and made as they are asked for. Many are views of the weights: write to none,
    and use each before the next step of training. Every rank of a sharded model must go through all of them.
    """
    checks.check_choice("format", format, EXPORT_FORMATS)
    checks.check_choice("merge", merge, MERGES)
    from moe_mx.integrations.checkpoints.writing.stream import Stream

    return iter(Stream(model, format, merge))
