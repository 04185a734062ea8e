"""Presets: the settings of a training run, as TOML files that users copy and edit."""

import math
import reprlib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.recipes.data.text import open_text
from moe_mx.recipes.run.settings import Training, between

FORMAT = 1
BUILT_IN = Path(__file__).parents[1] / "presets"


@dataclass(frozen=True)
class Shape:
    """The [model] table."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    num_experts: int
    top_k: int
    intermediate_size: int
    shared_intermediate_size: int = between(0, math.inf, 0)
    score: Literal["softmax", "sigmoid"] = "softmax"
    balance: Literal["bias", "loss"] = "bias"
    vocab_size: int = 256
    groups: int = 1
    top_groups: int = between(0, math.inf, 0)
    routed_scale: float = between(0, math.inf, 1.0)
    router_bias: bool = False
    balance_rate: float = between(0, math.inf, 0.0)
    balance_over: Literal["micro_batch", "step"] = "micro_batch"
    sequence_loss_rate: float = between(0, math.inf, 0.0)
    z_loss_rate: float = between(0, math.inf, 0.0)

    def __post_init__(self) -> None:
        _check_multiple("hidden_size", self.hidden_size, "2 x heads", 2 * self.heads)
        _check_multiple("heads", self.heads, "kv_heads", self.kv_heads)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k is {self.top_k}, but must be at most num_experts ({self.num_experts})")


@dataclass(frozen=True)
class Preset:
    model: Shape
    training: Training
    mxfp8: Config


def _check_multiple(name: str, value: int, of: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"{name} is {value}, but must be a multiple of {of} ({divisor})")


def built_in() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def read_preset(name: str) -> dict[str, Any]:
    """The tables of a built-in preset or of a file, not yet checked."""
    path = BUILT_IN / f"{name}.toml" if name in built_in() else Path(name)
    if not path.exists():
        raise UsageError(f"--preset is {name!r}, but must be a TOML file or one of {', '.join(built_in())}")
    try:
        with open_text(path) as file:
            tables = tomllib.loads(file.read())
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    if not tables:
        raise UsageError(f"{path} is empty; start from a copy of a preset in {BUILT_IN}")
    if (version := tables.pop("format", FORMAT)) != FORMAT:
        raise UsageError(f"{path} has format = {reprlib.repr(version)}, but this release reads format {FORMAT}")
    return tables
