"""The dense layer."""

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, config_to_hold
from moe_mx.functional.linear import linear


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
        self.config = config_to_hold(config)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, config=self.config)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}"
