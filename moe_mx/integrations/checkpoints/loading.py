"""Builds a transformers model whose experts never exist whole as floats.

transformers places and loads every parameter, with room of the right size where the experts' projections would be.
That room then gives way to the projections, or to this rank's share of them, which are filled from the files.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import is_deepspeed_zero3_enabled, is_fsdp_enabled
from transformers.utils import cached_file

from moe_mx.config import Config
from moe_mx.integrations import conversion, quantizing
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.checkpoints.filling import Changes, Plan, plan_for, write
from moe_mx.integrations.checkpoints.load_report import LoadReport
from moe_mx.integrations.checkpoints.schemes import Scheme
from moe_mx.integrations.checkpoints.shards import Shards, read_json
from moe_mx.integrations.checkpoints.sources import sources_of
from moe_mx.integrations.checkpoints.tensors import stored_tensors
from moe_mx.integrations.checkpoints.writing.origin import note_origin
from moe_mx.nn.frozen import measure_range, projections
from moe_mx.parallel.agreement import gather, together
from moe_mx.parallel.ddp import hide_from_ddp
from moe_mx.parallel.layout import Layout
from moe_mx.parallel.meshes import group_of

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
THEIR_PARALLELISM = ("distributed_config", "device_mesh", "tp_plan", "tp_size")
OTHER_WAYS = (
    "Pass layout=moe_mx.parallel.Layout(...) to have each rank read its share. A checkpoint of floats can also be "
    "loaded by from_pretrained, and then given to moe_mx.convert"
)


@dataclass
class Room:
    """What transformers loads in place of a projection: memory that is never touched."""

    like: Tensor

    def __getitem__(self, _: object) -> Tensor:
        return torch.empty_like(self.like, device="cpu")


def _device_of(layout: Layout) -> torch.device:
    kind = layout.world.device_type
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def _check_placement(options: dict[str, Any], layout: Layout | None) -> None:
    for name in THEIR_PARALLELISM:
        if options.get(name) is not None:
            raise ValueError(
                f"load_pretrained takes no {name}, as transformers cannot shard what it reads. {OTHER_WAYS}"
            )
    if is_deepspeed_zero3_enabled():
        raise ValueError(
            f"load_pretrained does not work under ZeRO-3, which splits weights as they are made. {OTHER_WAYS}"
        )
    if layout is None:
        return
    if is_fsdp_enabled():
        raise ValueError("FSDP_CPU_RAM_EFFICIENT_LOADING leaves the model empty on most ranks: unset it to use layout=")
    device, given = _device_of(layout), options.get("device_map")
    if given is not None and str(given) not in ("cpu", device.type, str(device), str(device.index)):
        raise ValueError(f"device_map is {given!r}, but with a layout it must be 'cpu' or this rank's own '{device}'")
    if given is None and device.type != "cpu":
        options["device_map"] = device


def refuse_adapter(source: str, **hub: Any) -> None:
    if cached_file(source, "adapter_config.json", _raise_exceptions_for_missing_entries=False, **hub):
        raise ValueError(
            f"{source} holds an adapter, but must hold a model alone. Name the base model, in a folder of its own, and "
            "give the adapter to peft.PeftModel.from_pretrained, or to moe-mx export as --adapter"
        )


def _read_config(source: str, given: Any, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the options that were not settings of it."""
    apart = {name: options.pop(name) for name in ("dtype", "torch_dtype") if name in options}
    if given is None:
        config, options = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **hub, **options | {"trust_remote_code": False}
        )
        options = {name: value for name, value in options.items() if name not in (*hub, "name_or_path")}
    elif isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        raise TypeError(f"config is a {type(given).__name__}, but must be a moe_mx.Config or a config of transformers")
    vars(config).pop("transformers_weights", None)  # which keeps transformers from files that it would misread
    config.dtype = config.dtype or torch.bfloat16
    return config, options | apart


def _take_scheme(source: str, config: Any, find: Callable[[str], Path | None]) -> Scheme:
    """Removes from the config what it says of the files' quantization, which would be false of a later save."""
    scheme = Scheme(source)
    for part in (config, config.get_text_config()):
        vars(part).pop("expert_dtype", None)
        for name in ("quantization_config", "compression_config"):
            if (settings := vars(part).pop(name, None)) is not None:
                scheme.add(settings)
    if file := find("hf_quant_config.json"):
        settings = read_json(file)
        scheme.add(settings.get("quantization", settings))
    return scheme


def _class_of(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    fitting = (cls for cls in named if getattr(cls, "config_class", None) is type(config))
    cls = next(fitting, None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if cls is None:
        raise ValueError(f"config.json names no class of transformers in architectures: {config.architectures}")
    return cls


def _load_the_rest(
    cls: Any, config: Any, state: dict[str, Any], plans: dict[str, Plan], spread: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, torch.device], list[str]]:
    """Returns a model whose planned projections are floats on meta, their modules' devices, and the missing keys."""
    places = [(path, name) for path, plan in plans.items() for name in plan.sources]
    floats = {}

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """`from_pretrained` has no hook between building a model and loading it, so the constructor makes the room."""
        self.__class__ = cls
        cls.__init__(self, *args, **kwargs)
        for path, name in places:
            module = self.get_submodule(path)
            floats[path, name] = module.get_parameter(name)
            room = plans[path].room(name, floats[path, name])[: 0 if spread else None]
            module.register_parameter(name, nn.Parameter(room, requires_grad=False))
            state[f"{path}.{name}"].like = room

    state |= {f"{path}.{name}": Room(torch.empty(0, dtype=torch.bfloat16)) for path, name in places}
    # transformers tells its own models from custom code by their module.
    with_room: Any = type(cls.__name__, (cls,), {"__init__": __init__, "__module__": cls.__module__})
    model, info = with_room.from_pretrained(
        None, config=config, state_dict=state, **options | {"output_loading_info": True}
    )
    devices = {path: model.get_parameter(f"{path}.down_proj").device for path in plans}
    for path, name in places:
        model.get_submodule(path).register_parameter(name, floats[path, name])
    return model, devices, sorted(info["missing_keys"])


def _read_all_but_experts(
    source: str,
    format: str | None,
    trainable: bool,
    layout: Layout | None,
    ours: Config | None,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Plan], dict[str, torch.device]]:
    _check_placement(options, layout)
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}

    def find(name: str) -> Path | None:
        path = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
        return None if path is None else Path(path)

    refuse_adapter(source, **hub)
    config, options = _read_config(source, options.pop("config", None), hub, options)
    scheme, cls = _take_scheme(source, config, find), _class_of(config)
    shards = Shards(source, find)
    tensors = stored_tensors(shards, scheme)
    with torch.device("meta"):
        outline = cls(copy.deepcopy(config))
    conversion.convert(outline, ours)
    experts, spread = quantizing.experts_of(outline), layout is not None
    wanted = {f"{path}.{name}" for path, module in experts.items() for name in projections(module)}
    sources = sources_of(outline, tensors, wanted, options.get("key_mapping"))
    planned = {path: plan_for(path, module, sources, format, trainable, spread) for path, module in experts.items()}
    plans = {path: plan for path, plan in planned.items() if plan}

    taken = {piece.stored for plan in plans.values() for found in plan.sources.values() for piece in found.pieces}
    state = {key: stored for key, stored in tensors.items() if stored not in taken}
    if "generation_config" not in options and (file := find("generation_config.json")):
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(file.parent)
    model, devices, missing = _load_the_rest(cls, config, state, plans, spread, options)
    shards.release()
    model.name_or_path = model.config.name_or_path = source
    if file := find("config.json"):
        note_origin(model, file.parent)
    if missing:
        raise ValueError(f"{len(missing)} of the model's tensors are missing from {source}: {', '.join(missing[:5])}")
    for path in plans:
        if reason := quantizing.obstacle(model.get_submodule(path), "e4m3"):
            raise ValueError(f"cannot load {path}: {reason}")
    return model, plans, devices


def _allocate_share(module: nn.Module, plan: Plan, layout: Layout) -> None:
    """Shards the module on meta. Its small tensors, such as biases, are loaded already, and keep their values."""
    small = dict(module.named_parameters()) | dict(module.named_buffers())
    small = {name: x.detach() for name, x in small.items() if name not in plan.sources}
    plan.allocate(module, torch.device("meta"))
    layout.shard_experts(module.to("meta"))
    module.to_empty(device=_device_of(layout))
    targets = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, x in small.items():
        write(name, targets[name], x)


def load(source: str, format: str | None, trainable: bool, layout: Layout | None, options: dict[str, Any]) -> Any:
    if not isinstance(layout, Layout | None):
        raise TypeError(f"layout is a {type(layout).__name__}, but must be a moe_mx.parallel.Layout")
    ours = options.pop("config") if isinstance(options.get("config"), Config) else None
    group = group_of(layout.world) if layout else None

    def on_all_ranks() -> contextlib.AbstractContextManager[None]:
        return together(ValueError, group) if layout else contextlib.nullcontext()

    with on_all_ranks():
        model, plans, devices = _read_all_but_experts(source, format, trainable, layout, ours, options)
        conversion.convert(model, ours)
    readings = {}
    for path, plan in plans.items():
        module = model.get_submodule(path)
        if layout:
            _allocate_share(module, plan, layout)
        else:
            plan.allocate(module, devices[path])
        with on_all_ranks():
            changes: Changes = plan.fill(module, (ours or Config()).rounding)
        for of_rank in gather(changes, group).values() if layout else ():
            changes |= of_rank
        readings[path] = plan.reading(changes)
        if plan.format:
            measure_range(module)

    if layout and layout.world.size() == torch.distributed.get_world_size():  # else the experts have other replicas
        hide_from_ddp(model, [key for path in plans for key, _ in model.get_submodule(path).named_parameters(path)])
    model._weight_conversions = None  # those that were used lack the experts'; this has it save by the family's own
    if any(plan.format for plan in plans.values()):
        saved.keep_codes_apart(model)
    model.moe_mx_load_report = LoadReport(
        {path: r for path, r in readings.items() if {r.published, r.held} != {"floats"}}
    )
    if any(reading.changed and reading.published != "floats" for reading in readings.values()):
        warnings.warn(repr(model.moe_mx_load_report), stacklevel=3)
    return model
