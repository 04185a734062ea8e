"""TRL's weight syncs, to vLLM and to a reference model. By themselves they take the bytes of codes for weights."""

import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.nn.frozen import is_frozen

if TYPE_CHECKING:
    from moe_mx.integrations.checkpoints.api import ExportFormat

# The method of TRL's `VLLMGeneration` that yields what a sync sends, and its record of those names and shapes.
SOURCE, RECORD = "_iter_named_params", "_weight_metadata"


def sync_with_trl(trainer: Any, format: "ExportFormat") -> None:
    """Makes a trainer of TRL with `use_vllm=True` send `export_tensors(model, format, merge=True)` in each sync.

    format: that of the checkpoint which the server was started on, an unquantized one or an export of this model.
    """
    from moe_mx.integrations.checkpoints.api import export_tensors

    generation = getattr(trainer, "vllm_generation", None)
    if generation is None:
        raise ValueError(f"trainer is a {type(trainer).__name__} without vLLM, but must be TRL's, with use_vllm=True")
    if not hasattr(generation, SOURCE):
        raise RuntimeError("this version of TRL syncs weights in a way that moe_mx does not know: install trl==1.20.0")

    export_tensors(generation.model, format, merge=True)  # which checks the arguments and the model
    tied, served = getattr(generation.model.config, "tie_word_embeddings", False), {}
    if generation.mode == "colocate":
        served = _check_server(generation.model.name_or_path, None, format)
    elif generation.accelerator.is_main_process:  # which alone has a client
        info = generation.vllm_client.get_server_info()["model_config"]
        served = _check_server(info["model"], info["quantization"] is not None, format)
    else:
        tied = False

    def pairs() -> Iterator[tuple[str, torch.Tensor]]:
        for key, x in export_tensors(generation.model, format, merge=True):
            if key.endswith("lm_head.weight") and tied and served.get("tie_word_embeddings", True):
                raise ValueError(
                    "an adapter has set the head apart from the embeddings, but the server ties them and would pass "
                    "over it: leave the embeddings out of the LoraConfig's target_modules"
                )
            yield key, x

    vars(generation).update({SOURCE: pairs, RECORD: None})


def _check_server(source: str, quantized: bool | None, format: str) -> dict[str, Any]:
    """vLLM would cast floats to the codes of a quantized layer, and the reverse, without a word.

    source: the server's checkpoint, which may be on another machine. quantized: what the server says, if it is asked.
    Returns that checkpoint's config, if it is on this machine.
    """
    from moe_mx.integrations.checkpoints.writing.origin import Origin

    origin = Origin.of(source) if source else None
    if quantized == (format == "bf16") or (origin and origin.export_format() != format):
        raise ValueError(
            f"format is {format!r}, but vLLM was started on {source}, which holds other kinds of tensors. Call "
            f"export_pretrained(model, folder, {format!r}, merge=True) and start it on that folder. In colocate mode, "
            "set model.name_or_path to the folder before you make the trainer"
        )
    return origin.config if origin else {}


def guard(model: nn.Module) -> None:
    """Makes a sync of this model's codes raise. Each trainer tags its model, by when TRL has been imported."""
    vars(model)["add_model_tags"] = functools.partial(_add_model_tags, model)
    _guard_the_sync()


def _add_model_tags(model: Any, tags: Any) -> None:
    _guard_the_sync()
    type(model).add_model_tags(model, tags)


def _mix_into_reference(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
    """The step of `sync_ref_model`. Floats take TRL's own arithmetic, and frozen codes that both have stay."""
    for old, new in zip(target_model.parameters(), model.parameters(), strict=True):
        if isinstance(codes := local(old.data), TrainableCodes):
            codes.copy_(codes.floats().lerp_(local(new.data).float(), alpha))
        elif old.is_floating_point() or not torch.equal(old, new):
            old.data.mul_(1.0 - alpha).add_(new.data, alpha=alpha)


def _guard_the_sync() -> None:
    if callback := getattr(sys.modules.get("trl.trainer.callbacks"), "SyncRefModelCallback", None):
        callback._sync_target_model = staticmethod(_mix_into_reference)
    cls: Any = getattr(sys.modules.get("trl.generation.vllm_generation"), "VLLMGeneration", None)
    if cls is None or hasattr(cls.sync_weights, "moe_mx_guarded"):
        return
    sync_weights = cls.sync_weights

    @functools.wraps(sync_weights)
    def guarded(self: Any) -> Any:
        if SOURCE not in vars(self) and any(map(is_frozen, self.model.modules())):
            raise RuntimeError(
                "TRL would send vLLM the bytes of quantized experts as if they were weights, and without their "
                "adapters. Call moe_mx.sync_with_trl(trainer, format) before training"
            )
        return sync_weights(self)

    vars(guarded)["moe_mx_guarded"] = True
    cls.sync_weights = guarded
