"""`quantize_experts`: keeps only the codes of a model's experts, frozen or trainable."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from moe_mx import checks
from moe_mx.formats.codes import REGIONS, Codes, Format
from moe_mx.integrations import conversion
from moe_mx.integrations.checkpoints import saved
from moe_mx.integrations.converter import config_of, is_ours, is_transposed, runs_in_mxfp8, set_quantizing
from moe_mx.integrations.peft import adoption
from moe_mx.kernels.operands import BLOCK
from moe_mx.nn.frozen import Frozen, codes_of, describe, freeze, frozen_of, make_trainable, parameters_of, projections


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that run in MXFP8."""
    return {name: module for name, module in model.named_modules() if is_ours(module)}


def floats_of(module: nn.Module, name: str) -> Tensor:
    """A projection of experts that are not quantized, as [E, out, in]."""
    weight = module.get_parameter(name).detach()
    return weight.mT if is_transposed(module) else weight


def describe_floats(module: nn.Module, format: str, padded: bool = False) -> Frozen:
    shapes = {name: tuple(floats_of(module, name).shape) for name in projections(module)}
    return Frozen(format, shapes, module.get_parameter("down_proj").dtype, is_transposed(module), padded)


def obstacle(module: Any, format: str) -> str | None:
    """Why the experts cannot be read whole, or cannot be held in the format."""
    if any(hasattr(parameter, "device_mesh") for parameter in module.parameters()):
        return "its parameters are sharded; do this before expert_parallel and fully_shard, or on a gathered copy"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "accelerate has offloaded its parameters; choose a device_map that keeps the experts in memory"
    if len(projections(module)) != 2:
        return "it must have the parameters down_proj and gate_up_proj or up_proj, with no parametrization"
    shapes = (frozen_of(module) or describe_floats(module, format)).shapes
    for name, (_, _, depth) in shapes.items():
        if format == "e2m1" and depth % BLOCK:
            return f"{name} takes {depth} inputs, but e2m1 needs a multiple of {BLOCK}; use e4m3"
    return None


def training_obstacle(module: nn.Module) -> str | None:
    if getattr(module, "use_main_grad", False):
        return "it has use_main_grad=True, but trainable codes get their gradient in .grad"
    if (weights := config_of(module).weights) != "e4m3":
        return f"its Config has weights={weights!r}, but trainable codes are multiplied as they are, in e4m3"
    return None


def _freeze_all(modules: Collection[nn.Module], format: str) -> None:
    """Modules that share a parameter share its codes. Nothing here holds floats, so each is freed as it is replaced."""
    keys = {module: {name: id(getattr(module, name)) for name in projections(module)} for module in modules}
    done: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for module, ids in keys.items():
        frozen, rounding = frozen_of(module), config_of(module).rounding
        if frozen is None or frozen.trainable:
            for name, key in ids.items():
                if key not in done:
                    codes = codes_of(module, name) if frozen else Codes.of(floats_of(module, name), format, rounding)
                    done[key] = parameters_of(codes)
            freeze(module, frozen or describe_floats(module, format), {name: done[key] for name, key in ids.items()})


def _make_all_trainable(modules: Collection[nn.Module]) -> None:
    """If the user has frozen some of the experts, those stay frozen."""
    floats = (module for module in modules if getattr(frozen_of(module), "trainable", True))
    trains = {(module, name): p.requires_grad for module in floats for name, p in module.named_parameters()}
    done: dict[int, nn.Parameter] = {}
    for module in modules:
        make_trainable(module, frozen_of(module) or describe_floats(module, "e4m3"), done)
    if any(flag for (_, name), flag in trains.items() if name.endswith("_proj")):
        for (module, name), flag in trains.items():
            module.get_parameter(name).requires_grad_(flag)


def quantize_experts(
    model: nn.Module, format: Format = "e4m3", *, trainable: bool = False
) -> conversion.ConversionReport:
    """Replaces the floats of an `Experts`, a `MoE` or a transformers model's experts by codes, and freezes them.

    format: "e4m3" has one scale for each 128 x 128 tile, and takes a byte a weight. "e2m1" is MXFP4, and takes 0.53.
    trainable: gives each e4m3 code a second byte, so that `TileAdafactor` can train it. It takes frozen experts too,
        but if only some have `requires_grad=False`, those keep it.

    A transformers model is converted first, unless it is converted already: then the experts that `convert` kept
    unquantized stay so. Make the optimizer afterwards. If an argument is refused, the model is unchanged.
    """
    conversion.check_model(model)
    checks.check_choice("format", format, tuple(REGIONS))
    checks.check_choice("trainable", trainable, (True, False))
    if trainable and format != "e4m3":
        raise ValueError(f"format is {format!r}, but must be 'e4m3' with trainable=True")
    theirs = any(map(runs_in_mxfp8, model.modules()))
    only_ours = experts_of(model) and not any("has_gate" in vars(module) for module in model.modules())
    conversion_report = None if theirs or only_ours else conversion.convert(model)
    chosen, adapted = experts_of(model), adoption.adopt(model)
    for name, module in chosen.items():
        reason, frozen = obstacle(module, format), frozen_of(module)
        if trainable:
            reason = reason or training_obstacle(module)
        elif frozen and frozen.format != format:
            reason = f"it holds {frozen.format} codes, which would be rounded a second time; start from its floats"
        for why in filter(None, map(adapted[module].get, projections(module))):
            reason = f"its adapter takes PEFT's own route, which needs floats, since {why}"
        if reason:
            if conversion_report:
                conversion.unconvert(model)
            raise ValueError(f"quantize_experts cannot take {name or type(module).__name__}: {reason}")

    saved.keep_codes_apart(model)
    for module in chosen.values():
        set_quantizing(module, True)
    if trainable:
        _make_all_trainable(chosen.values())
    else:
        _freeze_all(chosen.values(), format)

    converted = {name: describe(module) + adoption.describe(adapted[module]) for name, module in chosen.items()}
    skipped = {name: "it is not converted" for name, module in model.named_modules() if "has_gate" in vars(module)}
    skipped |= conversion_report.skipped if conversion_report else {}
    return conversion.ConversionReport(
        converted, {name: reason for name, reason in skipped.items() if name not in chosen}
    )
