"""Which formats can hold a model's experts, and which of them holds what was trained."""

from dataclasses import dataclass

from moe_mx.integrations.checkpoints.writing import formats
from moe_mx.integrations.checkpoints.writing.experts import Projection
from moe_mx.integrations.checkpoints.writing.naming import PerExpert
from moe_mx.integrations.checkpoints.writing.report import ExportReport
from moe_mx.integrations.checkpoints.writing.rounding import tuned_from_codes
from moe_mx.integrations.converter import runs_in_mxfp8

KEEP_ALL = "format='bf16' holds it most closely, and merge='stochastic' keeps all of it on average"


def _trained_in(p: Projection) -> str | None:
    """The codes that forward passes make of master weights, if they are such."""
    return p.config.weights if not p.frozen and p.weight.requires_grad and runs_in_mxfp8(p.layer.module) else None


@dataclass
class Choice:
    quantized: list[Projection]
    per_expert: dict[str, PerExpert | None]
    merge: bool | str | None
    to_files: bool
    report: ExportReport

    def _obstacle(self, format: str) -> str | None:
        for projection in self.quantized:
            if reason := formats.obstacle(projection, self.per_expert[projection.key], format, self.to_files):
                return f"{projection.key} cannot be written in {formats.TITLES[format]}: {reason}"
        return None

    def _loses_a_tuning(self, format: str) -> bool:
        """Masters that are being trained do not: their forward passes multiply the very codes that are written."""
        if format == "bf16" or self.merge == "stochastic":
            return False
        fitting = ("e2m1",) if format == "e2m1" else ("e2m1", "e4m3")
        return tuned_from_codes((p for p in self.quantized if not p.frozen and _trained_in(p) not in fitting), format)

    def _rounds_again(self, format: str) -> bool:
        narrower = (p for p in self.quantized if p.frozen and p.frozen.format == "e4m3")
        return any(format == "e2m1" or (format == "mxfp8" and p.has_float_scales) for p in narrower)

    def checked(self, format: str) -> str:
        if reason := self._obstacle(format):
            others = " or ".join(repr(other) for other in formats.TITLES if not self._obstacle(other))
            raise ValueError(f"format is {format!r}, but must be {others} for this model. {reason}")
        if self._rounds_again(format):
            self.report.notes.append("the experts' e4m3 codes were rounded a second time")
        if self._loses_a_tuning(format):
            self.report.warn(
                f"the experts are a small tuning of codes, and rounding drops most of that tuning; {KEEP_ALL}"
            )
        return format

    def default(self) -> str:
        """The smallest format that holds what was trained."""
        if self.merge is True and any(projection.adapted for projection in self.quantized):
            return "bf16"
        held = {p.frozen.format if p.frozen else p.config.weights for p in self.quantized}
        four_bits = held == {"e2m1"} or all(formats.is_gpt_oss(p) and not _trained_in(p) for p in self.quantized)
        reasons = []
        for format in ("e2m1",) * four_bits + ("e4m3",):
            reason = self._obstacle(format)
            if reason is None and self._rounds_again(format):
                reason = f"{formats.TITLES[format]} would round the experts' codes a second time"
            if reason is None and self._loses_a_tuning(format):
                reason = f"the experts are a small tuning of codes, which {formats.TITLES[format]} would round away"
            if reason is None:
                return format
            reasons.append(reason)
        self.report.notes.append(f"the format is bf16, since {reasons[0]}")
        return "bf16"
