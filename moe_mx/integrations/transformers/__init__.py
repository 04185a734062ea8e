"""The experts of transformers. Importing this package registers `experts_implementation="moe_mx"`."""

import contextlib

from moe_mx.integrations.transformers import by_name  # noqa: F401
from moe_mx.integrations.transformers.experts import LayerConfig

with contextlib.suppress(ImportError):  # without PEFT, no adapter can follow
    from moe_mx.integrations.peft import lora  # noqa: F401

__all__ = ["LayerConfig"]
