"""`finetune --lora`: PEFT adapters on a model's experts."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from moe_mx.errors import UsageError
from moe_mx.files import replacing
from moe_mx.nn.frozen import projections
from moe_mx.recipes.hf.causal_lm import decoder_parts
from moe_mx.recipes.hf.pretrained import Pretrained

MAX_RANK = 1024
ALL_LINEAR, PREFIX = "all-linear", "base_model.model."  # as PEFT spells them
LEARNING_RATE = 2e-4  # An adapter starts from zero, and wants larger steps than weights do.


def add_adapters(model: Any, rank: int, modules: Sequence[str], base: Pretrained) -> Any:
    """modules: the last parts of the names of dense layers to adapt too."""
    import peft

    names = dict(model.named_modules())
    targets = {f"{path.rpartition('.')[2]}.{name}" for path, module in names.items() for name in projections(module)}
    if not targets:
        raise UsageError(f"--model {base.name} has no experts for --lora to adapt")
    dense = [module for module in modules if module != ALL_LINEAR]
    for module in dense:
        if not any(f".{path}".endswith(f".{module}") for path in names):
            raise UsageError(f"--lora-modules has {module!r}, which ends the name of none of the model's layers")
    if ALL_LINEAR in modules:
        dense += _linear_layers(model)
    # The adapter is loaded onto the whole model too, where a tower's layers may be named like the decoder's.
    whole = base.outlines()[0]
    own = tuple(f"{path}." for path in decoder_parts(whole))
    ends = tuple(f".{module}" for module in dense)
    towers = [path for path, _ in whole.named_modules() if path.endswith(ends) and not f"{path}.".startswith(own)]
    leave_alone = ALL_LINEAR in modules or type(whole).__name__ != type(model).__name__
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=dense,
        exclude_modules=towers if towers and leave_alone else None,
        target_parameters=sorted(targets),
        task_type="CAUSAL_LM",
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"PEFT cannot adapt --model {base.name}: {error}") from None


def _linear_layers(model: Any) -> list[str]:
    """Those of the decoder, each with its parent's name, as PEFT takes a bare "down_proj" for the experts' too."""
    decoder = model.get_submodule(decoder_parts(model)[0])
    # Mamba's fused kernel reads this layer's weight and never calls it, so PEFT refuses it.
    uncalled = {getattr(module, "out_proj", None) for module in decoder.modules() if "Mamba" in type(module).__name__}
    paths = (path for path, module in decoder.named_modules() if type(module) is nn.Linear and module not in uncalled)
    return sorted({re.sub(r"^.*?\.\d+\.", "", path) for path in paths})


def summary(model: Any) -> str:
    adapted = [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]
    experts = sum(hasattr(module, "parameter_name") for module in adapted)
    return f"adapters on {experts} projections of the experts, and on {len(adapted) - experts} dense layers"


def write_adapter(model: Any, base: Pretrained, draft: Path, tensors: dict[str, Tensor]) -> None:
    """tensors: the adapter's, whole."""
    model.save_pretrained(draft, state_dict=tensors, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # a blank model card
    _write_tokenizer(base, draft)
    if len(outlines := base.outlines()) > 1:
        _name_for_each(outlines, decoder_parts(model.get_base_model()), draft / "adapter_model.safetensors")


def _write_tokenizer(base: Pretrained, draft: Path) -> None:
    """With the files that transformers does not save again, as an export takes these in place of the base model's."""
    from moe_mx.integrations.checkpoints.writing.companions import TEMPLATES, TOKENIZER, files_in
    from moe_mx.integrations.checkpoints.writing.origin import Origin

    Origin(base.full_name, base.folder).fetch_companions()
    for name, path in files_in(base.folder, (*TOKENIZER, *TEMPLATES)).items():
        (draft / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, draft / name)
    base.tokenizer.save_pretrained(draft)


def _name_for_each(models: Sequence[Any], parts: tuple[str, str], file: Path) -> None:
    """vLLM names the layers as the whole model does, and AutoPeftModelForCausalLM as its text model does.

    Each passes over the other's names without an error, so the adapter holds its tensors under both.
    """
    saved = load_file(file)
    renamed = {
        f"{PREFIX}{new}.{key.removeprefix(f'{PREFIX}{old}.')}": tensor.clone()
        for model in models
        for old, new in zip(parts, decoder_parts(model), strict=True)
        for key, tensor in saved.items()
        if old != new and key.startswith(f"{PREFIX}{old}.")
    }
    with replacing(file, sole_writer=True) as draft:
        save_file(saved | renamed, draft, {"format": "pt"})
