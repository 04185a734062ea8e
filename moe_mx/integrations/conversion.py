"""`convert`: switches the experts of an existing model to MXFP8, in place."""

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from moe_mx.config import DEFAULT, Config, config_or_default, config_to_hold
from moe_mx.integrations.converter import Converter, runs_in_mxfp8
from moe_mx.integrations.linears import LinearConverter
from moe_mx.integrations.peft import adoption
from moe_mx.integrations.watching import watch
from moe_mx.nn.dcp import guard_dcp
from moe_mx.nn.experts import Experts
from moe_mx.nn.frozen import describe, is_frozen
from moe_mx.torch_internals import remove_hooks

Filter = Callable[[str, nn.Module], bool | Config]

# A model can hold a framework's modules only if the framework is imported, so no converter imports one that is not.
FRAMEWORKS = {
    "transformers.integrations.moe": ("moe_mx.integrations.transformers.experts", "InterfaceConverter"),
    "transformers.models.llama4.modeling_llama4": ("moe_mx.integrations.transformers.llama4", "Llama4Converter"),
}
LINEAR = LinearConverter()


@dataclass(frozen=True, repr=False)
class ConversionReport:
    """What `convert` did, by module name: how each converted module now runs, and why each other was skipped."""

    converted: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"moe_mx: {len(self.converted)} converted, {len(self.skipped)} skipped"]
        for outcome, modules in (("converted", self.converted), ("skipped", self.skipped)):
            lines += [f"  {outcome} {name or '(the model itself)'}: {text}" for name, text in modules.items()]
        return "\n".join(lines)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def _expert_converters() -> list[Converter]:
    loaded = (converter for framework, converter in FRAMEWORKS.items() if framework in sys.modules)
    return [getattr(importlib.import_module(module), name)() for module, name in loaded]


def _chosen_linears(model: nn.Module, linears: str | Sequence[str]) -> set[str]:
    patterns = [linears] if isinstance(linears, str) else linears
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"linears is {linears!r}, but must be a pattern of module names such as '*.mlp.*', or a list")
    names = [name for name, module in model.named_modules() if LINEAR.matches(module)]
    chosen = set()
    for pattern in patterns:
        matched = {name for name in names if fnmatchcase(name, pattern)}
        if not matched:
            known = ", ".join(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)) or "none"
            raise ValueError(f"linears holds {pattern!r}, which names no nn.Linear. The model has: {known}")
        chosen |= matched
    # PEFT's low-rank factors live under the layer that they adapt, and are too thin to gain anything.
    return {name for name in chosen if not {"lora_A", "lora_B"} & set(name.split("."))}


def seems_to_hold_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("Experts", "GroupedMLP", "SequentialMLP"))


def _left_alone(module: nn.Module) -> str | None:
    """What to report about a module that no converter takes, if it seems to hold experts."""
    if isinstance(module, Experts):
        return "it is a moe_mx.Experts already"
    if seems_to_hold_experts(module):
        return f"{type(module).__name__} is not a kind of experts that convert knows; see docs/integrations.md"
    return None


def _refuse_codes(module: nn.Module, refusal: str) -> None:
    if any(map(is_frozen, module.modules())):
        raise ValueError(
            f"{refusal}, so nothing was changed: its experts hold only codes. Start again from their floats, or get "
            "those with load_pretrained(..., trainable=True)."
        )


def _decide(filter: Filter | None, name: str, module: nn.Module, config: Config) -> Config | None:
    verdict = True if filter is None else filter(name, module)
    if isinstance(verdict, bool):
        return config if verdict else None
    if not isinstance(verdict, Config):
        raise TypeError(f"filter returned {verdict!r} for {name!r}, but must return True, False or a moe_mx.Config")
    return verdict


def set_hooks(model: nn.Module) -> None:
    """On the modules that run in MXFP8, and on no others."""
    guard_dcp()
    for module in model.modules():
        changed = any(
            cls.__module__.startswith(__package__) for cls in type(module).__mro__ if "Converted" in cls.__name__
        )
        watch(module, changed or runs_in_mxfp8(module))
        if hasattr(type(module), "base_model_prefix"):  # a model of transformers
            from moe_mx.integrations.transformers.resuming import load_saved_names

            remove_hooks(module, load_saved_names)
            if any(map(runs_in_mxfp8, module.modules())):
                module.register_load_state_dict_pre_hook(load_saved_names)


def convert(
    model: nn.Module,
    config: Config | None = None,
    filter: Filter | None = None,
    *,
    linears: str | Sequence[str] = (),
) -> ConversionReport:
    """Makes the model's experts run in MXFP8. Its parameters, `state_dict` and optimizer stay as they are.

    filter: called as `filter(name, module)` for each module that can be converted. It returns True to convert it,
        False to keep it unquantized, or a `Config` to use in place of `config`.
    linears: shell-style patterns of module names, such as "*.shared_experts.*". Each `nn.Linear` that matches one is
        converted too.

    Converting again applies the new choices. If this raises, as it does when nothing would be converted, the model
    is unchanged.
    """
    check_model(model)
    config = config_or_default(config)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is a {type(filter).__name__}, but must be a function of (name, module) or None")
    converters, chosen_linears = _expert_converters(), _chosen_linears(model, linears)

    plan: dict[str, tuple[Converter, nn.Module, Config | None]] = {}
    skipped: dict[str, str] = {}
    for name, module in model.named_modules():
        converter = LINEAR if name in chosen_linears else next((c for c in converters if c.matches(module)), None)
        if converter is None:
            reason = _left_alone(module)
            if reason and not any(not outer or name.startswith(f"{outer}.") for outer in (*plan, *skipped)):
                skipped[name] = reason
        elif reason := converter.revert_obstacle(module):
            skipped[name] = f"it stays as an earlier convert left it: {reason}"
        elif reason := converter.obstacle(module):
            skipped[name] = reason
        else:
            plan[name] = converter, module, _decide(filter, name, module, config)
            if plan[name][2] is None:
                _refuse_codes(module, f"the filter cannot keep {name or 'the model'} unquantized")
                skipped[name] = "the filter keeps it unquantized"

    if plan.keys() <= skipped.keys():
        raise ValueError(
            f"convert found nothing to convert in {type(model).__name__}. It takes the experts of transformers, and "
            "the dense layers named in linears=; docs/integrations.md covers torchtitan, Megatron and your own models."
            + (f"\n{ConversionReport({}, skipped)}" if skipped else "")
        )

    for converter, module, choice in plan.values():
        if choice is None:
            converter.exclude(module)
        else:
            converter.apply(module, config_to_hold(choice))
    set_hooks(model)
    converted, adapted = {}, adoption.adopt(model)
    for name, (converter, module, choice) in plan.items():
        if choice is not None:
            codes = "".join(f", {describe(part)}" for part in module.modules() if is_frozen(part))
            lora = "".join(adoption.describe(adapted[part]) for part in module.modules())
            converted[name] = converter.describe(module) + codes + ("" if choice == DEFAULT else f", {choice}") + lora
    return ConversionReport(converted, skipped)


def unconvert(model: nn.Module) -> list[str]:
    """Undoes `convert`, also on a copy of a converted model. Returns the names of the modules that it restored."""
    check_model(model)
    converters = [*_expert_converters(), LINEAR]
    found = [(name, module, c) for name, module in model.named_modules() for c in converters if c.matches(module)]
    for name, module, converter in found:
        _refuse_codes(module, f"unconvert cannot restore {name or 'the model'}")
        if reason := converter.revert_obstacle(module):
            raise ValueError(
                f"unconvert cannot restore {name or 'the model'}, so it changed nothing: {reason}. "
                "Load its state_dict into a new model instead."
            )
    restored = [name for name, module, converter in found if converter.revert(module)]
    set_hooks(model)
    return restored
