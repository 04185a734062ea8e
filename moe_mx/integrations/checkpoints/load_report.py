"""What `load_pretrained` read, and what rounding did to it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Reading(NamedTuple):
    """Of the experts of one layer, or of several."""

    published: str  # the layouts in the files
    held: str  # "e4m3", "trainable e4m3", "e2m1" or "floats"
    values: int
    changed: int  # the values that GEMMs do not read exactly as published
    squared_error: float
    squared_norm: float

    @property
    def error(self) -> float:
        """The norm of the change, over that of the published values."""
        return (self.squared_error / self.squared_norm) ** 0.5 if self.changed else 0.0


def _total(readings: Iterable[Reading]) -> Reading:
    published, held, *numbers = zip(*readings, strict=True)
    return Reading(published[0], held[0], *map(sum, numbers))


@dataclass(frozen=True, repr=False)
class LoadReport:
    """experts: by module name. Floats that stay floats are not among them."""

    experts: dict[str, Reading]

    @property
    def changed(self) -> int:
        return sum(reading.changed for reading in self.experts.values())

    @property
    def error(self) -> float:
        return _total(self.experts.values()).error if self.experts else 0.0

    def __repr__(self) -> str:
        kinds = defaultdict(list)
        for reading in self.experts.values():
            kinds[reading.published, reading.held].append(reading)
        lines = []
        for readings in kinds.values():
            total, layers = _total(readings), f"{len(readings)} layer{'s' * (len(readings) > 1)}"
            line = f"moe_mx: the experts of {layers} are published in {total.published}, and held in {total.held}"
            if total.changed:
                line += (
                    f": rounding changed {total.changed:,} of {total.values:,} values, and adds an error of "
                    f"{100 * total.error:.2g}% ({100 * max(r.error for r in readings):.2g}% in the worst layer)"
                ) + " to the codes, whose remainders keep 8 more bits" * total.held.startswith("trainable")
            lines.append(line + ", exactly" * (not total.changed and total.held != "floats"))
        return "\n".join(lines) or "moe_mx: the experts are floats"
