"""Builds a transformers model whose experts never exist as floats.

transformers places and loads every parameter, with room for codes where the experts' floats would be. That room is
then filled from the files, a few experts at a time.
"""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import cached_file

from moe_mx.config import Config
from moe_mx.formats.codes import Codes
from moe_mx.integrations import conversion, quantizing
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.layouts import check_scheme, stored_tensors
from moe_mx.integrations.checkpoints.shards import Shards
from moe_mx.integrations.checkpoints.sources import Source, sources_of
from moe_mx.nn.frozen import codes_of, freeze, measure_range, parameters_of, projections, thaw

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass
class Plan:
    """How one experts module is to be held and filled."""

    format: str
    padded: bool
    sources: dict[str, Source]
    scales: dict[str, torch.dtype]

    def make_room(self, module: nn.Module) -> None:
        frozen, meta = quantizing.describe_floats(module, self.format, self.padded), torch.device("meta")
        room = {
            name: Codes.empty(frozen.stored_shape(name), self.format, meta, self.scales[name]) for name in self.scales
        }
        freeze(module, frozen, {name: parameters_of(codes) for name, codes in room.items()})


@dataclass
class Room:
    """What transformers loads in place of codes: memory that is not touched until it is filled."""

    like: Tensor

    def __getitem__(self, _: object) -> Tensor:
        return torch.empty_like(self.like, device="cpu")


def _plan(path: str, module: nn.Module, sources: dict[str, Source], format: str | None, trainable: bool) -> Plan | None:
    """None for experts that transformers is to load as floats."""
    own = {name: sources[f"{path}.{name}"] for name in projections(module) if f"{path}.{name}" in sources}
    formats = {format for source in own.values() for format in source.formats}
    if (trainable and not any(source.own for source in own.values())) or (formats <= {None} and format is None):
        return None
    chosen = next(iter(formats - {None}), format)
    assert chosen is not None
    reason = next(filter(None, (source.obstacle() for source in own.values())), None)
    if len(formats) > 1:
        reason = f"its tensors are of several formats ({', '.join(sorted(f or 'floats' for f in formats))})"
    if reason:
        raise ValueError(f"cannot load {path} as codes: {reason}. Pass trainable=True, then call quantize_experts")
    if reason := quantizing.obstacle(module, chosen):
        raise ValueError(f"cannot load {path} as codes: {reason}")
    if lost := next((name for name in projections(module) if name not in own), None):
        raise ValueError(f"{path}.{lost} is missing from the checkpoint")
    if format not in (None, chosen):
        warnings.warn(
            f"moe_mx: the experts stay in {chosen}, as published; format={format!r} is for floats", stacklevel=5
        )

    shapes = quantizing.describe_floats(module, chosen).shapes
    padded = any(source.needs_padding(shapes[name]) for name, source in own.items())
    for name, source in own.items():
        source.check(path, quantizing.describe_floats(module, chosen, padded), name)
    return Plan(chosen, padded, own, {name: source.scales_dtype() for name, source in own.items()})


def _read_config(source: str, given: Any, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config without its quantization, and the options that were not settings of it."""
    apart = {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    if given is None:
        config, options = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **hub, **options | {"trust_remote_code": False}
        )
        options = {name: value for name, value in options.items() if name not in (*hub, "name_or_path")}
    else:
        config = copy.deepcopy(given)
    for part in (config, config.get_text_config()):
        if (scheme := vars(part).pop("quantization_config", None)) is not None:
            check_scheme(source, scheme)
    config.dtype = config.dtype or torch.bfloat16
    return config, options | apart


def _class_of(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    fitting = (cls for cls in named if getattr(cls, "config_class", None) is type(config))
    cls = next(fitting, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if cls is None:
        raise ValueError(f"config.json names no class of transformers in architectures: {config.architectures}")
    return cls


def _with_room(cls: Any, plans: dict[str, Plan]) -> Any:
    """`from_pretrained` has no hook between building a model and loading it, so the constructor makes the room."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = cls
        cls.__init__(self, *args, **kwargs)
        conversion.convert(self)
        for path, plan in plans.items():
            plan.make_room(self.get_submodule(path))

    # transformers tells its own models from custom code by their module.
    return type(cls.__name__, (cls,), {"__init__": __init__, "__module__": cls.__module__})


def load(source: str, format: str | None, trainable: bool, options: dict[str, Any]) -> Any:
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    given = options.pop("config", None)
    ours, theirs = (given, None) if isinstance(given, Config) else (None, given)

    def find(name: str) -> Path | None:
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
        return None if path is None else Path(path)

    config, options = _read_config(source, theirs, hub, options)
    shards, cls = Shards(source, find), _class_of(config)
    tensors = stored_tensors(shards)
    with torch.device("meta"):
        outline = cls(copy.deepcopy(config))
    conversion.convert(outline)
    experts = quantizing.experts_of(outline)
    wanted = {f"{path}.{name}" for path, module in experts.items() for name in projections(module)}
    sources = sources_of(outline, tensors, wanted, options.get("key_mapping"))
    planned = {path: _plan(path, module, sources, format, trainable) for path, module in experts.items()}
    plans = {path: plan for path, plan in planned.items() if plan}

    taken = {piece.stored for plan in plans.values() for found in plan.sources.values() for piece in found.pieces}
    state: dict[str, Any] = {key: stored for key, stored in tensors.items() if stored not in taken}
    for path, plan in plans.items():
        plan.make_room(experts[path])
        room = (name + end for name in plan.sources for end in ("", "_scales"))
        state |= {f"{path}.{name}": Room(experts[path].get_parameter(name)) for name in room}
    if "generation_config" not in options and (file := find("generation_config.json")):
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(file.parent)
    model, info = _with_room(cls, plans).from_pretrained(
        None, config=config, state_dict=state, **options | {"output_loading_info": True}
    )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"{len(missing)} of the model's tensors are missing from {source}: {', '.join(missing[:5])}")

    for path, plan in plans.items():
        module = model.get_submodule(path)
        if reason := quantizing.obstacle(module, plan.format):
            raise ValueError(f"cannot load {path} as codes: {reason}")
        for name, found in plan.sources.items():
            shards.release()
            found.fill(codes_of(module, name), module.moe_mx_frozen, name, (ours or Config()).rounding)
        measure_range(module)
        if trainable:
            thaw(module)
            module.requires_grad_()
    shards.release()
    model.name_or_path = model.config.name_or_path = source
    model._weight_conversions = None  # those that were used lack the experts'; this has it save by the family's own
    conversion.convert(model, ours)
    if plans and not trainable:
        saved.keep_codes_apart(model)
    return model
