"""What an export tells its caller."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

from moe_mx.integrations.checkpoints.writing.formats import TITLES
from moe_mx.integrations.checkpoints.writing.rounding import Survival


@dataclass(repr=False)
class ExportReport:
    """What `export_pretrained` wrote."""

    folder: Path = Path()
    format: str = ""
    experts: list[str] = field(default_factory=list)  # the modules that are in the format
    survival: dict[str, Survival] = field(default_factory=dict)  # for each projection with a merged adapter
    carried: list[str] = field(default_factory=list)  # tensors of the model's checkpoint that the model lacks
    notes: list[str] = field(default_factory=list)

    @property
    def survived(self) -> float | None:
        """The share of the experts' update that the export holds, or None if none was merged."""
        return sum(self.survival.values(), Survival()).share if self.survival else None

    def warn(self, text: str) -> None:
        self.notes.append(text)
        warnings.warn(f"moe_mx: {text}", stacklevel=2)

    def __repr__(self) -> str:
        lines = [
            f"moe_mx: wrote {self.folder}, with the experts of {len(self.experts)} layers in {TITLES[self.format]}"
        ]
        if self.survival:
            total = sum(self.survival.values(), Survival())
            name, least = min(self.survival.items(), key=lambda item: item[1].share)
            lines.append(
                f"{total.share:.0%} of the adapters' update to the experts survives rounding (the least is "
                f"{least.share:.0%}, in {name}), beside noise of {total.noise:.0%} of its size"
                + "; format='bf16' adds less"
                * (self.format != "bf16" and total.noise > 0.3)
            )
        if self.carried:
            lines.append(f"{len(self.carried)} tensors that the model lacks are kept, such as {self.carried[0]}")
        return "\n  ".join(lines + self.notes)
