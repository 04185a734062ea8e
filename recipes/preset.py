"""Presets: the settings of a training run, as TOML files that users copy and edit."""

import dataclasses
import difflib
import math
import reprlib
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.recipes.text import open_text

T = TypeVar("T")

FORMAT = 1
BUILT_IN = Path(__file__).parent / "presets"


def _between(least: float, most: float, default: float) -> Any:
    """A number's range. Without one, a whole number must be at least 1."""
    return field(default=default, metadata={"range": (least, most)})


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
    shared_intermediate_size: int = _between(0, math.inf, 0)
    score: Literal["softmax", "sigmoid"] = "softmax"
    balance: Literal["bias", "loss"] = "bias"
    vocab_size: int = 256
    groups: int = 1
    top_groups: int = _between(0, math.inf, 0)
    routed_scale: float = _between(0, math.inf, 1.0)
    router_bias: bool = False
    balance_rate: float = _between(0, math.inf, 0.0)
    balance_over: Literal["micro_batch", "step"] = "micro_batch"
    sequence_loss_rate: float = _between(0, math.inf, 0.0)
    z_loss_rate: float = _between(0, math.inf, 0.0)

    def __post_init__(self) -> None:
        _check_multiple("hidden_size", self.hidden_size, "2 x heads", 2 * self.heads)
        _check_multiple("heads", self.heads, "kv_heads", self.kv_heads)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k is {self.top_k}, but must be at most num_experts ({self.num_experts})")


@dataclass(frozen=True)
class Training:
    """The [training] table. Batch sizes count sequences, and `batch_size` those of all ranks together."""

    steps: int
    sequence_length: int
    batch_size: int
    micro_batch_size: int = _between(0, math.inf, 0)
    learning_rate: float = _between(0, math.inf, 1e-3)
    warmup: float = _between(0, 1, 0.1)
    weight_decay: float = _between(0, math.inf, 0.1)
    max_grad_norm: float = _between(0, math.inf, 1.0)
    seed: int = _between(0, 2**32 - 1, 0)
    eval_every: int = _between(0, math.inf, 100)
    eval_sequences: int = 256
    checkpoint_every: int = _between(0, math.inf, 500)
    probe_every: int = _between(0, math.inf, 0)
    ep: int = 1
    recompute: bool = False
    compile: bool = False
    schedule: Literal["linear", "cosine", "wsd"] = "linear"
    decay: float = _between(0, 1, 0.2)
    min_learning_rate: float = _between(0, math.inf, 0.0)
    keep_checkpoints: int = 1

    def __post_init__(self) -> None:
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(
                f"min_learning_rate is {self.min_learning_rate}, "
                f"but must be at most learning_rate ({self.learning_rate})"
            )


@dataclass(frozen=True)
class Preset:
    model: Shape
    training: Training
    mxfp8: Config


def _check_multiple(name: str, value: int, of: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"{name} is {value}, but must be a multiple of {of} ({divisor})")


def defaults_of(kind: type) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING}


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


def override(tables: dict[str, Any], assignments: Sequence[str]) -> None:
    """Applies `table.key=value` strings. A value that is not TOML is a string, so that it needs no quotes."""
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        table, dot, key = name.strip().partition(".")
        if not (equals and dot):
            raise UsageError(f"--set is {assignment!r}, but must be TABLE.KEY=VALUE, such as training.batch_size=8")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            value = text.strip()
        _table(tables, table)[key] = value


def parse(kind: type[T], values: dict[str, Any], prefix: str = "") -> T:
    """Checks tables against a dataclass, whose fields may be dataclasses too."""
    fields = {f.name: f for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in values:
        if key not in fields:
            raise UsageError(f"unknown key {prefix}{key}; {_suggestion(key, fields)}")
    checked = {}
    for name, f in fields.items():
        if isinstance(f.type, type) and dataclasses.is_dataclass(f.type):
            checked[name] = parse(f.type, _table(values, name), f"{name}.")
        elif name in values:
            checked[name] = _value(prefix + name, values[name], f)
        elif f.default is dataclasses.MISSING:
            raise UsageError(f"the preset lacks the key {prefix}{name}")
    try:
        return kind(**checked)
    except ValueError as error:
        raise UsageError(f"{prefix}{error}") from None


def _table(tables: dict[str, Any], name: str) -> dict[str, Any]:
    table = tables.setdefault(name, {})
    if not isinstance(table, dict):
        raise UsageError(f"{name} is {reprlib.repr(table)}, but must be a table, headed [{name}]")
    return table


def _suggestion(key: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(key.lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"


def _value(name: str, value: Any, f: dataclasses.Field[Any]) -> Any:
    if choices := get_args(f.type):
        good, wanted = value in choices, f"one of {', '.join(choices)}"
    elif f.type is bool:
        good, wanted = isinstance(value, bool), "true or false"
    else:
        least, most = f.metadata.get("range", (1, math.inf))
        good = type(value) in (int, f.type) and least <= value <= most and value != math.inf
        wanted = "a whole number" if f.type is int else "a number"
        wanted += f" that is {least} or more" if most == math.inf else f" from {least} to {most}"
    if not good:
        raise UsageError(f"{name} is {reprlib.repr(value)}, but must be {wanted}")
    return value
