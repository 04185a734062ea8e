"""`save_pretrained` of a model with quantized experts.

Under the names of their floats, codes would be loaded by transformers as if they were weights. So they are saved under
names that it does not know, and that `load_pretrained` does: `<module>.moe_mx_v1_<format>.<parameter>`.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_mx.formats.trainable import REMAINDER
from moe_mx.integrations import trl
from moe_mx.nn.frozen import frozen_of, projections

VERSION = 1
KEY = re.compile(r"(?P<module>.+)\.moe_mx_v(?P<version>\d+)_(?P<format>\w+)\.(?P<name>\w+)")
# transformers makes up the weights that it does not find, and only warns of a quant_method that it does not know. This
# setting names the file of the weights, and it refuses one that is no such name by quoting it.
NOT_FOR_TRANSFORMERS = {
    "transformers_weights": "transformers cannot read these experts. Use moe_mx.load_pretrained, or write a plain "
    "checkpoint with moe-mx export --format bf16"
}


def _names_apart(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each name that a state_dict may have for codes, with the one to save it under."""
    for path, module in model.named_modules(remove_duplicate=False):
        if frozen := frozen_of(module):
            for name in (projection + end for projection in frozen.shapes for end in ("", "_scales", REMAINDER)):
                yield f"{path}.{name}", f"{path}.moe_mx_v{VERSION}_{frozen.format}.{name}"


def load_saved_codes(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before `load_state_dict`, to which `Trainer` hands the saved files when it resumes."""
    from transformers.core_model_loading import revert_weight_conversion

    for name, apart in _names_apart(model) if any(map(KEY.fullmatch, state)) else ():
        # transformers saves some families' blocks under other names.
        for saved in revert_weight_conversion(model, {apart: torch.empty(0, device="meta")}):
            if prefix + saved in state:
                state[prefix + name] = state.pop(prefix + saved)
    # Under strict=False, the experts would stay as they are, or take the codes' bytes for weights.
    plain = ((path, module) for path, module in model.named_modules() if not frozen_of(module))
    floats = (f"{prefix}{path}.{name}" for path, module in plain for name in projections(module))
    as_bytes = (key for key in floats if key in state and not state[key].is_floating_point())
    if key := next(chain(filter(KEY.fullmatch, state), as_bytes), None):
        raise ValueError(
            f"{key} is of quantized experts, but this model does not hold those experts in that format. Quantize or "
            "load it as the saved one was, such as by moe_mx.quantize_experts(model, trainable=True)"
        )


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    state, renamed = dict(model.state_dict() if state_dict is None else state_dict), False
    for name, apart in _names_apart(model):
        if name in state:
            state[apart], renamed = state.pop(name), True
    if renamed and any(hasattr(x, "device_mesh") for x in state.values()):
        raise ValueError(
            "save_pretrained cannot write experts that are sharded over ranks: have every rank call "
            "moe_mx.export_pretrained, or moe_mx.parallel.checkpoint.save to resume from"
        )
    with _refused_by_transformers(model.config) if renamed else contextlib.nullcontext():
        return type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **options)


@contextlib.contextmanager
def _refused_by_transformers(config: Any) -> Iterator[None]:
    """config.json is marked as soon as it is written, so before any weights are, and before it is sent to the Hub."""

    def save_marked(folder: Any, *args: Any, **options: Any) -> None:
        del config.save_pretrained
        config.save_pretrained(folder, *args, **options)
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_bytes()) | NOT_FOR_TRANSFORMERS, indent=2), encoding="utf-8")

    config.save_pretrained = save_marked
    try:
        yield
    finally:
        vars(config).pop("save_pretrained", None)


def keep_codes_apart(model: nn.Module) -> None:
    """Keeps the transformers models in `model` from passing codes off as floats, in files or to TRL's server."""
    for module in model.modules():
        if hasattr(type(module), "base_model_prefix"):
            if "save_pretrained" not in vars(module):
                module.register_load_state_dict_pre_hook(load_saved_codes)
            vars(module)["save_pretrained"] = functools.partial(save_pretrained, module)
            trl.guard(module)
