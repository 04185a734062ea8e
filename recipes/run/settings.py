"""A run's settings: tables of TOML, which --set overrides, checked against dataclasses."""

import dataclasses
import difflib
import math
import reprlib
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

from moe_mx.errors import UsageError

T = TypeVar("T")


def between(least: float, most: float, default: float) -> Any:
    """A number's range. Without one, a whole number must be at least 1."""
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class Training:
    """The [training] table. Batch sizes count sequences, and `batch_size` those of all ranks together."""

    steps: int
    sequence_length: int
    batch_size: int
    micro_batch_size: int = between(0, math.inf, 0)
    learning_rate: float = between(0, math.inf, 1e-3)
    warmup: float = between(0, 1, 0.1)
    weight_decay: float = between(0, math.inf, 0.1)
    max_grad_norm: float = between(0, math.inf, 1.0)
    seed: int = between(0, 2**32 - 1, 0)
    eval_every: int = between(0, math.inf, 100)
    eval_sequences: int = 256
    checkpoint_every: int = between(0, math.inf, 500)
    probe_every: int = between(0, math.inf, 0)
    ep: int = 1
    recompute: bool = False
    compile: bool = False
    schedule: Literal["linear", "cosine", "wsd"] = "linear"
    decay: float = between(0, 1, 0.2)
    min_learning_rate: float = between(0, math.inf, 0.0)
    keep_checkpoints: int = 1
    trainable_codes: bool = False

    def __post_init__(self) -> None:
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(
                f"min_learning_rate is {self.min_learning_rate}, "
                f"but must be at most learning_rate ({self.learning_rate})"
            )


def defaults_of(kind: type) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING}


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
