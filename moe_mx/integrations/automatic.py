"""What `moe_mx.auto` does to transformers."""

import contextlib
import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

import moe_mx
from moe_mx.checks import check_choice
from moe_mx.config import Config
from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.integrations.conversion import ConversionReport, seems_to_hold_experts


def _settings() -> tuple[Config, str]:
    text, codes = os.environ.get("MOE_MX_CONFIG", ""), os.environ.get("MOE_MX_CODES", "")
    check_choice("MOE_MX_CODES", codes, ("", "frozen", "trainable"))
    fields: dict[str, Any] = dict(part.partition("=")[::2] for part in text.replace(",", " ").split())
    try:
        for name in fields:
            check_choice("a field", name, tuple(field.name for field in dataclasses.fields(Config)))
        return Config(**fields), codes
    except ValueError as error:
        raise ValueError(f"MOE_MX_CONFIG is {text!r}, but must be like 'scales=strict,saved=mxfp8': {error}") from None


def _routed_experts(model: nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if name.endswith(".experts") or (seems_to_hold_experts(module) and "shared" not in name)
    ]


def _note_origin(model: Any, options: dict[str, Any]) -> None:
    from transformers.utils import cached_file

    from moe_mx.integrations.checkpoints.writing.origin import note_origin

    place = {name: options[name] for name in ("cache_dir", "revision", "subfolder") if name in options}
    with contextlib.suppress(OSError):  # the caller gave the config, or the weights too
        if file := cached_file(model.name_or_path, "config.json", local_files_only=True, **place):
            note_origin(model, Path(file).parent)


def _convert(model: Any, options: dict[str, Any]) -> None:
    if not (experts := _routed_experts(model)):
        return
    _note_origin(model, options)
    (config, codes), title = _settings(), f"{type(model).__name__} from {model.name_or_path}"
    refusal = f"moe_mx.auto cannot convert {title}, which would run unquantized"
    try:
        report = moe_mx.convert(model, config)
    except ValueError as error:
        raise ValueError(f"{refusal}: {error}") from error
    done = [f"{name}." for name in report.converted]
    for name in experts:
        if not any(other.startswith(f"{name}.") or f"{name}.".startswith(other) for other in done):
            raise ValueError(f"{refusal} in {name}.\n{ConversionReport({}, report.skipped)}")
    if codes:
        report = moe_mx.quantize_experts(model, trainable=codes == "trainable")
    if codes == "trainable":
        _give_trainers_our_optimizer()
    how = "; ".join(dict.fromkeys(report.converted.values()))
    print(f"moe_mx.auto: {title} has {len(report.converted)} MoE layers in MXFP8: {how}", file=sys.stderr, flush=True)


@functools.cache
def _give_trainers_our_optimizer() -> None:
    """No other can step trainable codes, and a config file cannot name it."""
    from transformers import Trainer

    theirs = Trainer.get_optimizer_cls_and_kwargs

    def choose(args: Any, model: Any = None) -> tuple[Any, Any]:
        trained = (p for p in (model.parameters() if model else ()) if p.requires_grad)
        if not any(isinstance(local(p), TrainableCodes) for p in trained):
            return theirs(args, model)
        print("moe_mx.auto: trainable codes need TileAdafactor, which replaces the optimizer", file=sys.stderr)
        return moe_mx.TileAdafactor, {"lr": args.learning_rate}

    Trainer.get_optimizer_cls_and_kwargs = staticmethod(choose)


def install() -> None:
    _settings()
    from transformers.modeling_utils import PreTrainedModel

    load = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(cls, *args, **kwargs)
        if not cls.__init__.__module__.startswith("moe_mx."):  # `load_pretrained` has yet to read the experts
            _convert(loaded[0] if isinstance(loaded, tuple) else loaded, kwargs)
        return loaded

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
