"""The dense layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.config import Config, Unquantized, config_to_hold
from moe_mx.functional.linear import linear
from moe_mx.nn.experts import before_wrapping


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

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """PEFT asks for these before it wraps one."""
        for prepare in () if torch.compiler.is_compiling() else before_wrapping:
            prepare()
        return super().named_modules(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.config, Unquantized):
            return super().forward(input)
        return linear(input, self.weight, self.bias, config=self.config)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}"
