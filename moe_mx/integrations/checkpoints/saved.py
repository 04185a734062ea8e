"""`save_pretrained` of a model with quantized experts.

Under the names of their floats, codes would be loaded by transformers as if they were weights. So they are saved under
names that it does not know, and that `load_pretrained` does: `<module>.moe_mx_v1_<format>.<parameter>`.
"""

import functools
import re
from typing import Any

from torch import Tensor, nn

from moe_mx.formats.trainable import REMAINDER
from moe_mx.nn.frozen import frozen_of

VERSION = 1
KEY = re.compile(r"(?P<module>.+)\.moe_mx_v(?P<version>\d+)_(?P<format>\w+)\.(?P<name>\w+)")


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    state = dict(model.state_dict() if state_dict is None else state_dict)
    for path, module in model.named_modules(remove_duplicate=False):
        if frozen := frozen_of(module):
            for name in (projection + end for projection in frozen.shapes for end in ("", "_scales", REMAINDER)):
                if f"{path}.{name}" in state:
                    state[f"{path}.moe_mx_v{VERSION}_{frozen.format}.{name}"] = state.pop(f"{path}.{name}")
    return type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **options)


def keep_codes_apart(model: nn.Module) -> None:
    """Gives the outermost transformers model in `model`, if there is one, the `save_pretrained` above."""
    outermost = next((module for module in model.modules() if hasattr(type(module), "base_model_prefix")), None)
    if outermost is not None:
        vars(outermost)["save_pretrained"] = functools.partial(save_pretrained, outermost)
