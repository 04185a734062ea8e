"""The shape of a transformers model's expert layer, from its config alone."""

import torch

from moe_mx.cli.bench.shapes import LayerShape
from moe_mx.errors import UsageError, require
from moe_mx.integrations.conversion import convert

# What the families' configs call the number of experts per token.
TOP_K_NAMES = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def layer_of(model: str, tokens: int) -> LayerShape:
    """The model is built on the meta device, so no weights are read or made, and no code of its own is run."""
    require("--model", "transformers")
    import transformers

    from moe_mx.integrations.transformers.experts import read_mlp

    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        with torch.device("meta"):
            built = transformers.AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # each family checks its config in its own way
        raise UsageError(f"--model is {model!r}, whose config transformers cannot use: {error}") from error
    try:
        convert(built)
    except ValueError as error:
        raise UsageError(f"--model is {model!r}, which has no experts to time: {error}") from error
    mlp = read_mlp(next(module for module in built.modules() if "moe_mx_config" in vars(module)))
    assert mlp.up.master is not None and mlp.down.master is not None
    (experts, _, hidden), intermediate = mlp.up.master.shape, mlp.down.master.shape[2]
    top_k = next((k for name in TOP_K_NAMES if isinstance(k := getattr(config, name, None), int)), None)
    if top_k is None:
        raise UsageError(
            f"--model is {model!r}, whose config has none of {', '.join(TOP_K_NAMES)}. With K experts per token, "
            f"run: moe-mx bench layer --shape {tokens},{hidden},{intermediate},{experts},K"
        )
    return LayerShape(tokens, hidden, intermediate, experts, top_k, mlp.activation, mlp.up.bias is not None)
