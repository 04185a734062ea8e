"""Converts `nn.Linear`."""

from torch import Tensor, nn

from moe_mx.config import Config
from moe_mx.integrations.converter import Converter, class_obstacle, dtype_obstacle, set_class
from moe_mx.integrations.watching import note_call
from moe_mx.nn.linear import Linear


class ConvertedLinear(Linear):
    """A `moe_mx.Linear` that was an `nn.Linear`, and that `unconvert` turns back."""

    def forward(self, input: Tensor) -> Tensor:
        note_call(self)
        return super().forward(input)


class LinearConverter(Converter):
    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def obstacle(self, module: nn.Module) -> str | None:
        if type(module) is Linear:
            return "it is a moe_mx.Linear already"
        return class_obstacle(module, nn.Linear, ConvertedLinear) or dtype_obstacle(module)

    def revert_obstacle(self, module: nn.Module) -> str | None:
        return class_obstacle(module, ConvertedLinear) if isinstance(module, ConvertedLinear) else None

    def describe(self, module: nn.Module) -> str:
        return "dense linear"

    def apply(self, module: nn.Module, config: Config) -> None:
        set_class(module, ConvertedLinear)
        vars(module)["config"] = config

    def revert(self, module: nn.Module) -> bool:
        if type(module) is not ConvertedLinear:
            return False
        set_class(module, nn.Linear)
        del module.config
        return True
