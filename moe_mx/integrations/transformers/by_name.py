"""Makes sure that a model which is given `experts_implementation="moe_mx"` runs in MXFP8.

transformers accepts the name for any model, and tells its owner nothing. So importing this module wraps the two methods
of `PreTrainedModel` after which a model may have the name. They do nothing more for any other.
"""

import functools
from typing import Any

from transformers import PreTrainedModel

from moe_mx.integrations.conversion import seems_to_hold_experts, set_hooks
from moe_mx.integrations.converter import runs_in_mxfp8
from moe_mx.integrations.peft.adoption import adopt
from moe_mx.integrations.transformers.experts import NAME

_post_init, _set_experts_implementation = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation


def _check_that_experts_ask(model: Any) -> None:
    experts = [module for module in model.modules() if seems_to_hold_experts(module)]
    if experts and not any("has_gate" in vars(module) or runs_in_mxfp8(module) for module in model.modules()):
        raise ValueError(
            f'experts_implementation is "{NAME}", but {type(experts[0]).__name__} ignores it, and would not run in '
            "MXFP8. For Llama 4, leave it out and call moe_mx.convert(model). For Liger, pass swiglu=False."
        )


@functools.wraps(_post_init)
def post_init(self: Any) -> None:
    if self.config._experts_implementation == NAME:
        _check_that_experts_ask(self)
        set_hooks(self)
    _post_init(self)


@functools.wraps(_set_experts_implementation)
def set_experts_implementation(self: Any, experts_implementation: str | dict[str, str]) -> None:
    wanted = experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
    had_it = NAME in self.get_experts_implementation().values()
    if NAME in wanted:
        _check_that_experts_ask(self)
    _set_experts_implementation(self, experts_implementation)
    if had_it or NAME in wanted:
        set_hooks(self)
        adopt(self)


PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation = post_init, set_experts_implementation
