"""Dense layers in MXFP8: a grouped product with one group."""

import math

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, config_or_default
from moe_mx.functional.grouped import grouped_mm


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, config: Config | None = None) -> Tensor:
    """`torch.nn.functional.linear` with its forward, dgrad and wgrad in MXFP8.

    input: [..., in]; weight: [out, in]; bias: [out]. Returns [..., out] in input's dtype or autocast's.
    """
    checks.check_tensor("weight", weight, {"out": None, "in": None})
    checks.check_tensor("input", input, None, device=weight.device)
    out_features, in_features = weight.shape
    if input.ndim == 0 or input.shape[-1] != in_features:
        raise ValueError(f"input has shape {list(input.shape)}, but must be [..., {in_features}]")
    if bias is not None:
        checks.check_tensor("bias", bias, {"out": out_features}, device=weight.device)
        bias = bias[None]
    checks.compute_dtype(input, "input", {"weight": weight})
    rows = math.prod(input.shape[:-1])
    offs = torch.full((1,), rows, dtype=torch.int32, device=input.device)
    y = grouped_mm(input.reshape(rows, in_features), weight[None].mT, offs=offs, bias=bias, config=config)
    return y.view(*input.shape[:-1], out_features)


class Linear(nn.Linear):
    """`torch.nn.Linear` with its GEMMs in MXFP8. It has the same parameters, so checkpoints load into either."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: Config | None = None,
    ) -> None:
        checks.check_size("in_features", in_features, 0, checks.MAX_WIDTH)
        checks.check_size("out_features", out_features, 0, checks.MAX_WIDTH)
        checks.check_dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.config = config_or_default(config)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, config=self.config)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}"
