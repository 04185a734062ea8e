"""The names that a family's checkpoints give to tensors, and those by which servers know the unquantized modules."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from moe_mx.integrations.checkpoints.writing.experts import Projection

# vLLM matches its skip list exactly against its own names. It fuses these layers with their neighbours, and not every
# one of its models looks a fused layer up by its parts.
FUSED = {
    "q_proj": "qkv_proj",
    "qkv": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "w1": "w13",
    "kv_a_proj_with_mqa": "fused_qkv_a_proj",
    "wk": "wk_weights_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
}
RENAMED = {"mamba": "mixer"}


class PerExpert(NamedTuple):
    """The names of a projection whose experts are tensors of their own."""

    parts: list[tuple[str, str]]  # what comes before and after an expert's number: for gate and up, or for the whole
    native: bool  # the family's checkpoints have these; if not they stack the experts, and only servers read these
    flipped: str | None = None  # the name of that stack, if its matrices are the transposes of the model's


class Names:
    """outline: the model without wrappers. origin: the names in the checkpoint that it was loaded from."""

    def __init__(self, outline: Any, origin: Collection[str]) -> None:
        self.model, self.prefix = outline, ""

        def applies(rule: Any) -> bool:
            """A prefix is put back only where that checkpoint had it."""
            return not isinstance(rule, PrefixChange) or any(rule.rename_source_key(key)[1] for key in origin)

        # `revert_weight_conversion` undoes these. The model's own would be those of whatever file it came from.
        outline._weight_conversions = list(filter(applies, get_model_conversion_mapping(outline, add_legacy=False)))

    def in_file(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {self.prefix + key: x for key, x in revert_weight_conversion(self.model, state).items()}

    def of(self, key: str) -> str:
        """The name of a tensor that is not rearranged."""
        return next(iter(self.in_file({key: torch.zeros(2, 2)})))

    def without_prefix(self, key: str) -> str:
        """A model with a head loads the checkpoint of one without, and the reverse. Their names differ by this."""
        return key.removeprefix(f"{self.model.base_model_prefix}.")

    def in_model(self, keys: Collection[str]) -> list[str]:
        """What transformers would load each of a checkpoint's tensors into, without the prefix."""
        rules = get_model_conversion_mapping(self.model) if keys else []
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        return [self.without_prefix(rename_source_key(key, renamings, converters)[0]) for key in keys]

    def per_expert(self, projection: Projection) -> PerExpert | None:
        """Has transformers rearrange two experts whose values are their positions. None if that cannot be followed."""
        if projection.has_bias:  # which no layout by experts has a place for
            return None
        probe = torch.arange(16).view(2, 4, 2)
        try:
            written = self.in_file({projection.key: probe})
        except (LookupError, ValueError, RuntimeError):  # it needs other tensors too, or real sizes
            return None
        gated = projection.name == "gate_up_proj"
        if len(written) == 1 and any(torch.equal(x, y) for x in written.values() for y in (probe, probe.mT)):
            if gated and not getattr(projection.layer.module, "is_concatenated", True):
                return None
            start = self.of(projection.layer.key("unnamed")).removesuffix("unnamed")
            leaves = ("gate_proj", "up_proj") if gated else (projection.name,)
            flipped = next((key for key, x in written.items() if x.shape != probe.shape), None)
            return PerExpert([(start, f".{leaf}.weight") for leaf in leaves], False, flipped)
        count, parts = len(written) // 2, []
        if projection.transposed or count not in (1, 2):
            return None
        for pieces in zip(*(expert.chunk(count) for expert in probe), strict=True):
            first, second = (next((key for key, x in written.items() if torch.equal(x, y)), "") for y in pieces)
            start, _, end = first.rpartition(".0.")
            if second != f"{start}.1.{end}":
                return None
            parts.append((f"{start}.", f".{end}"))
        return PerExpert(parts, native=True)


def skip_list(modules: Collection[str], quantized: Collection[str]) -> list[str]:
    """The unquantized modules under the names of transformers, of the files and of vLLM.

    transformers and SGLang skip all that is under a listed module, so none that contains quantized experts is listed.
    """
    split = (module.rpartition(".") for module in modules)
    names = {*modules, *(f"{parent}.{FUSED[leaf]}" for parent, _, leaf in split if leaf in FUSED)}
    names |= {".".join(RENAMED.get(word, word) for word in name.split(".")) for name in names}
    above = {".".join(path.split(".")[:end]) for path in quantized for end in range(path.count(".") + 2)}
    return sorted(names - above)
