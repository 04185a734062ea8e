"""The experts of transformers. Importing this package registers `experts_implementation="moe_mx"`."""

from moe_mx.integrations.transformers.experts import LayerConfig

__all__ = ["LayerConfig"]
