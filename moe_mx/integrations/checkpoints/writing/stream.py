"""A model as the (name, tensor) pairs of a checkpoint."""

import itertools
import re
from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from moe_mx.integrations import conversion
from moe_mx.integrations.checkpoints.writing import formats, unwrapping
from moe_mx.integrations.checkpoints.writing.choosing import KEEP_ALL, Choice
from moe_mx.integrations.checkpoints.writing.experts import Projection, holds_experts, other_tensors, projections_of
from moe_mx.integrations.checkpoints.writing.naming import Names
from moe_mx.integrations.checkpoints.writing.origin import Origin
from moe_mx.integrations.checkpoints.writing.report import ExportReport
from moe_mx.integrations.checkpoints.writing.rounding import rounded
from moe_mx.integrations.checkpoints.writing.unwrapping import Layer
from moe_mx.integrations.converter import runs_in_mxfp8
from moe_mx.torch_internals import own_state

Pairs = Iterator[tuple[str, Tensor]]


def _plain_model(model: nn.Module) -> Any:
    plain = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if plain is None:
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a transformers model, or PEFT's wrapper of one"
        )
    for module in model.modules():
        if isinstance(module, FSDPModule):  # a forward pass leaves it with gathered copies
            module.reshard()
    foreign = getattr(plain, "_device_mesh", None) is not None
    for name, x in model.named_parameters():
        if x.is_meta:
            raise ValueError(f"cannot export {name}: it is offloaded or on meta. Load the model into memory")
        if foreign or hasattr(x, "ds_id") or "_fsdp_wrapped_module" in name:
            raise ValueError(
                "cannot export a model that ZeRO-3, FSDP1 or transformers' distributed_config has sharded. Save it by "
                "their means and run moe-mx export on that, or shard it with FSDP2 or moe_mx.parallel.Layout"
            )
    return plain


def _check_adapters(model: nn.Module, merge: bool | str | None) -> None:
    wrappers = list(filter(unwrapping.is_wrapper, model.modules()))
    prompted = any(name.rpartition(".")[2] == "prompt_encoder" for name, _ in model.named_modules())
    if merge is None and (wrappers or prompted):
        raise ValueError(
            "the model has adapters, so merge must say what to do with them: pass merge=True to add them to the "
            "weights, or merge=False to write the base model alone"
        )
    if merge and prompted:
        raise ValueError("a tuned prompt or prefix is no update of the weights, so it cannot be merged")
    if merge and any(wrapper.disable_adapters for wrapper in wrappers):
        raise ValueError(f"merge is {merge!r}, but the adapters are disabled: enable them, or pass merge=False")
    if merge is False and any(getattr(wrapper, "merged", False) for wrapper in wrappers):
        raise ValueError(
            "merge is False, but the adapters are merged into the weights already: pass merge=True, or unmerge them"
        )


def _check_layer(layer: Layer) -> None:
    if type(layer.module).__module__.startswith("peft.") or (
        holds_experts(layer) and not all(hasattr(wrapper, "parameter_name") for wrapper in layer.wrappers)
    ):
        raise ValueError(f"{layer.path} has a kind of adapter that cannot be merged or left out: unload it first")
    for name, x in () if holds_experts(layer) else layer.module.named_parameters(layer.path, recurse=False):
        if x.itemsize == 1:
            raise ValueError(
                f"cannot export {name}: another library has quantized it. Load the model with moe_mx.load_pretrained"
            )


class Stream:
    """Making one checks the model and settles the format. Each tensor is computed when its turn comes.

    to_files: refuses what transformers would misread. dtype: of the format "bf16", for a model without adapters.
    """

    def __init__(
        self,
        model: nn.Module,
        format: str | None,
        merge: bool | str | None,
        to_files: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        conversion.check_model(model)
        _check_adapters(model, merge)
        self.model, self.merge, self.to_files, self.dtype = _plain_model(model), merge, to_files, dtype
        self.sharded = any(isinstance(x, DTensor) for x in model.parameters())
        self.layers = list(unwrapping.layers(self.model, adapted=bool(merge)))
        for layer in self.layers:
            _check_layer(layer)
        self.report = ExportReport()
        self.unquantized: set[str] = set()  # the modules that have a matrix of floats, by all their names
        self.untied = False

        self.origin = Origin.of_model(self.model)
        self.part = self.origin and self.origin.part_that_is(self.model.config.model_type)
        shards = self.origin and self.origin.shards
        self.names = Names(unwrapping.outline(self.model), shards.headers if shards else ())
        self.has_the_rest = self._find_in_origin()
        if self.origin and (self.has_the_rest or not self.is_of_origins_family):
            self.origin.check_tensors(self._unloaded)

        experts = {layer.path: projections_of(layer) for layer in self.layers if holds_experts(layer)}
        if not experts and format != "bf16":
            raise ValueError(f"{type(self.model).__name__} has no experts that moe_mx knows, so nothing to quantize")
        converted = {path: found for path, found in experts.items() if runs_in_mxfp8(found[0].layer.module)}
        self.quantized = [projection for found in (converted or experts).values() for projection in found]
        self.per_expert = {p.key: self.names.per_expert(p) for found in experts.values() for p in found}
        choice = Choice(self.quantized, self.per_expert, merge, to_files, self.report)
        self.format = self.report.format = choice.checked(format) if format else choice.default()
        self.experts = experts if self.format == "bf16" else converted or experts
        self.report.experts = list(self.experts)

    @property
    def has_native_names(self) -> bool:
        """Whether quantized experts are named as in the family's checkpoints, so that transformers finds them."""
        return all(names.native for p in self.quantized if (names := self.per_expert[p.key]))

    @property
    def is_of_origins_family(self) -> bool:
        return self.origin is not None and self.origin.describes(self.model.config.model_type)

    def _find_in_origin(self) -> bool:
        """Whether the model is that of its checkpoint, so that the checkpoint's other tensors still belong with it."""
        if self.origin is None or self.origin.shards is None:
            self.part = None
            return False
        theirs = self.origin.config.get(self.part or "text_config") or self.origin.config
        depth = getattr(self.model.config.get_text_config(), "num_hidden_layers", None)
        same = theirs.get("num_hidden_layers", depth) == depth and self.is_of_origins_family
        if self.part and same:
            embedding = next(layer for layer in self.layers if isinstance(layer.module, nn.Embedding))
            name = self.names.of(embedding.key("weight"))
            found = [key for key in self.origin.shards.headers if key == name or key.endswith(f".{name}")]
            same = len(found) == 1
            self.names.prefix = found[0].removesuffix(name) if same else ""
        if not same:
            self.part, self.names = None, Names(unwrapping.outline(self.model), ())
            self.report.notes.append(f"the model differs from {self.origin.name}, so none of its tensors is added")
        return same

    def _projection(self, projection: Projection, state: dict[str, Tensor]) -> Pairs:
        """Yields experts that are tensors of their own, and adds stacked ones to `state`."""
        names, format, frozen = self.per_expert[projection.key], self.format, projection.frozen
        runs = rounded(projection, format, self.merge == "stochastic", self.report.survival, self.dtype)
        if names and (names.native or format != "bf16"):
            for experts, run in runs:
                yield from formats.expert_tensors(projection, names, format, experts, run)
            return
        stacks: list[Tensor] = []
        for experts, (values, scales) in runs:
            if scales is None:
                values = frozen.unpad(projection.name, values) if frozen else values
                values = values.mT if projection.transposed else values
            parts = [values] if scales is None else [values, scales]
            if len(values) == projection.shape[0]:
                stacks = parts
                continue
            stacks = stacks or [x.new_empty((projection.shape[0], *x.shape[1:])) for x in parts]
            for stack, x in zip(stacks, parts, strict=True):
                stack[experts] = x
        if format != "bf16":
            yield from formats.gpt_oss_tensors(self.names.of(projection.key), *stacks).items()
        elif names and names.flipped and projection.shape[1] != projection.shape[2]:
            # transformers would save it as the model has it, and tell the two apart by shape. vLLM always transposes.
            yield names.flipped, stacks.pop().mT.contiguous()
        else:
            if names and names.flipped:
                self.report.warn(
                    f"{projection.key} has square matrices, which transformers and vLLM read in opposite ways. They "
                    "are written for transformers: to serve them with vLLM, pass format='mxfp8'"
                )
            state[projection.key] = stacks[0]

    def _floats(self, layer: Layer) -> dict[str, Tensor]:
        tensors = other_tensors(layer) if layer.path in self.experts else layer.tensors()
        if layer.path not in self.experts and any(x.ndim > 1 for x in tensors.values()):
            self.unquantized.add(layer.path)
        if self.format != "bf16" or not tensors:
            return tensors
        kept = {*(self.model._keep_in_fp32_modules or ()), *(self.model._keep_in_fp32_modules_strict or ())}
        for key, _ in layer.module.named_parameters(layer.path, recurse=False):
            if key in tensors and tensors[key].is_floating_point() and not any(name in key for name in kept):
                tensors[key] = tensors[key].to(self.dtype)
        return tensors

    def _tied(self) -> set[str]:
        """The tensors that a checkpoint leaves out, as they equal others. An adapter on one of a pair unties all."""
        owners = {layer.key(name): (layer, x) for layer in self.layers for name, x in own_state(layer.module).items()}
        tied = {key: other for key, other in self.model.all_tied_weights_keys.items() if {key, other} <= owners.keys()}
        for key, other in tied.items():
            (first, x), (second, y) = owners[key], owners[other]
            if x is not y or first.pending() or second.pending():
                self.untied |= not torch.equal(first.tensors()[key], second.tensors()[other].to(x.device))
        return set() if self.untied else set(tied)

    def _group(self, layer: Layer) -> str:
        """transformers may join the tensors of one block. Each embedding is large enough to go alone."""
        block = re.match(r".*?\.\d+(?=\.|$)", layer.path)
        return block[0] if block else layer.path if isinstance(layer.module, nn.Embedding) else ""

    def _of_the_model(self) -> Pairs:
        tied = self._tied()
        for _, group in itertools.groupby(self.layers, self._group):
            state: dict[str, Tensor] = {}
            for layer in group:
                for projection in self.experts.get(layer.path, ()):
                    yield from self._projection(projection, state)
                state |= {key: x for key, x in self._floats(layer).items() if key not in tied}
            yield from self._listed(iter(self.names.in_file(state).items() if state else ()))

    def _listed(self, floats: Pairs) -> Pairs:
        for key, x in floats:
            if x.ndim > 1:
                self.unquantized.add(key.rpartition(".")[0])
            yield key, x.contiguous()

    def _unloaded(self, origin: Origin, written: Set[str] = frozenset()) -> list[str]:
        """The keys of a checkpoint that transformers did not load. written: modules known to be loaded."""
        stems = {key: key.rpartition(".")[0] for key in (origin.shards.headers if origin.shards else ())}
        # An old head does not belong beside another one, and the scales of a cache were measured on other weights.
        stale = re.compile(r"(^|\.)lm_head\.\w+$|\.([kqv]_scale|inv_freq)$")
        keys = [key for key, stem in stems.items() if not ({key, stem} & written or stale.search(key))]
        bare = self.names.without_prefix
        state = {bare(layer.key(name)) for layer in self.layers for name in own_state(layer.module)}
        experts = tuple(bare(f"{layer.path}.") for layer in self.layers if holds_experts(layer))
        own = self.names.in_model(keys), self.names.in_model([f"{stems[key]}.weight" for key in keys])
        loaded = (any(name in state or name.startswith(experts) for name in names) for names in zip(*own, strict=True))
        return [key for key, is_loaded in zip(keys, loaded, strict=True) if not is_loaded]

    def carried(self, written: Set[str] = frozenset()) -> Pairs:
        """The tensors that the export takes from the model's checkpoint."""
        origin = self.origin
        return origin.floats(self._unloaded(origin, written)) if origin and self.has_the_rest else iter(())

    @torch.no_grad()
    def __iter__(self) -> Pairs:
        written = set()
        for key, x in self._of_the_model():
            written.add(key.removesuffix(".weight"))
            yield key, x
        for key, x in self._listed(self.carried(written)):
            self.report.carried.append(key)
            yield key, x if self.to_files else x.to(self.model.device)
        if (kept := self.report.survived) is not None and kept < 0.9 and self.merge != "stochastic":
            self.report.warn(f"rounding keeps only {kept:.0%} of the adapters' update to the experts; {KEEP_ALL}")
