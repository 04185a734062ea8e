"""`finetune --lora`: PEFT adapters on a model's experts."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_mx.errors import UsageError
from moe_mx.nn.frozen import projections

MAX_RANK = 1024
LEARNING_RATE = 2e-4  # An adapter starts from zero, and wants larger steps than weights do.


def check_installed() -> None:
    for package in ("peft", "accelerate"):
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"--lora needs {package}: pip install {package}")


def add_adapters(model: Any, rank: int, modules: Sequence[str], base_name: str) -> Any:
    """modules: the last parts of the names of dense layers to adapt too."""
    import peft

    names = dict(model.named_modules())
    targets = {f"{path.rpartition('.')[2]}.{name}" for path, module in names.items() for name in projections(module)}
    if not targets:
        raise UsageError(f"--model {base_name} has no experts for --lora to adapt")
    for module in modules:
        if not any(path.endswith(f".{module}") for path in names):
            raise UsageError(f"--lora-modules has {module!r}, which ends the name of none of the model's layers")
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(modules),
        target_parameters=sorted(targets),
        task_type="CAUSAL_LM",
    )
    model.name_or_path = base_name  # which the adapter records
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"PEFT cannot adapt --model {base_name}: {error}") from None


def write_adapter(model: Any, tensors: dict[str, Tensor] | None, draft: Path) -> None:
    """tensors: the adapter's, if the model's own are sharded."""
    model.save_pretrained(draft, state_dict=tensors, save_embedding_layers=False)
    (draft / "README.md").unlink(missing_ok=True)  # a blank model card
