"""`load_pretrained` and `export_pretrained`. They import transformers only when they are called."""

import os
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from moe_mx import checks
from moe_mx.formats.codes import REGIONS, Format

if TYPE_CHECKING:
    from moe_mx.integrations.checkpoints.exporting import ExportReport
    from moe_mx.parallel import Layout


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
    format: Format = "e4m3",
    *,
    merge: bool | Literal["stochastic"] = False,
    tokenizer: Any = None,
) -> "ExportReport":
    """Writes a transformers model, with or without PEFT, as a checkpoint to serve. The model is left as it is.

    folder: must be new or empty. It appears whole or not at all.
    format: "e4m3" writes the experts in block FP8, as the codes that a forward pass under shared scales multiplies.
        "e2m1" writes those of gpt-oss in MXFP4. All other weights stay floats.
    merge: adds the active adapters to the weights. True rounds each sum to the nearest code, which can round a small
        update away. "stochastic" rounds up or down at random, with a fixed seed, and so keeps it on average.
    tokenizer: is saved too, by its `save_pretrained`.
    """
    checks.check_choice("format", format, tuple(REGIONS))
    checks.check_choice("merge", merge, (False, True, "stochastic"))
    from moe_mx.integrations.checkpoints.exporting import export

    return export(model, folder, format, merge, tokenizer)
