"""A Hugging Face model's tokenizer, weights and routing, as `finetune` needs them."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_mx.errors import UsageError
from moe_mx.recipes.folder import MODEL_CONFIG
from moe_mx.recipes.text import text_of


@contextlib.contextmanager
def _loading(what: str, name: str) -> Iterator[Any]:
    try:
        import transformers
        from safetensors import SafetensorError
    except ImportError:
        raise UsageError("finetune needs transformers: pip install 'transformers>=5.17'") from None
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot load the {what} of --model {name}: {error}") from None


def load_config(name: str) -> Any:
    with _loading("config", name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise UsageError(f"--model {name} holds quantized weights, which cannot be trained; use its bf16 release")
    if not hasattr(config.get_text_config(), "vocab_size"):
        raise UsageError(f"--model {name} is a {config.model_type}, but must be a language model")
    return config.get_text_config()


def load_model(name: str, dtype: torch.dtype) -> Any:
    """From safetensors only, and with no code of the model's own: nothing that was downloaded is run."""
    with _loading("weights", name) as transformers:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )


class Tokenizer:
    """A `corpus.Encoder`. Each document starts as the tokenizer starts a text, and ends with its end token."""

    dtype = "<u4"

    def __init__(self, name: str, vocabulary: int) -> None:
        with _loading("tokenizer", name) as transformers:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not self._ids("some text"):
            raise UsageError(f"--model {name} has no tokenizer; save one into its folder")
        self.name = f"{name}, {len(self.tokenizer)} tokens, {self.tokenizer.chat_template}"
        self.vocabulary = vocabulary
        self.start = [token for token in self.tokenizer("")["input_ids"][:1] if token == self.tokenizer.bos_token_id]

    def render(self, record: dict[str, Any]) -> str:
        if "messages" not in record:
            return text_of(record)
        messages = record["messages"]
        if not (isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)):
            raise ValueError('"messages" must be a list of objects with "role" and "content"')
        if not self.tokenizer.chat_template:
            raise ValueError('it holds "messages", but the tokenizer has no chat template; give "text" instead')
        from jinja2 import TemplateError

        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False) if messages else ""
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses its messages: {error}") from None

    def encode(self, document: Iterator[str]) -> Iterator[bytes]:
        start, piece = self.start, ""
        for piece in document:
            ids = self._ids(piece)
            # A chat template writes the start and end tokens itself.
            yield self._pack(ids if ids[:1] == start else start + ids)
            start = []
        if self.tokenizer.eos_token_id is not None and not piece.rstrip().endswith(self.tokenizer.eos_token):
            yield self._pack([self.tokenizer.eos_token_id])

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _pack(self, ids: list[int]) -> bytes:
        if (largest := max(ids, default=0)) >= self.vocabulary:
            raise UsageError(f"the tokenizer gave the token {largest}, but the model has only {self.vocabulary}")
        return np.array(ids, self.dtype).tobytes()


class LoadCounter:
    """Counts the tokens that each layer's experts take in training, where the model passes them expert ids."""

    def __init__(self, model: nn.Module) -> None:
        self.counts: dict[nn.Module, Tensor] = {}
        for module in model.modules():
            if "has_gate" in vars(module):
                module.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        if module.training and ids is not None:
            ids = ids.flatten().long()
            # One more, for the id of an unused slot.
            counts = self.counts.setdefault(module, ids.new_zeros(module.num_experts + 1))
            counts.scatter_add_(0, ids, torch.ones_like(ids))

    def take(self) -> list[Tensor]:
        counts, self.counts = self.counts, {}
        return [layer[:-1] for layer in counts.values()]


def save_model(model: Any, tokenizer: Tokenizer, out: Path) -> None:
    """The config arrives last, so that transformers never loads a model that a kill cut short."""
    draft = out / ".model.partial"
    shutil.rmtree(draft, ignore_errors=True)
    model.save_pretrained(draft)
    tokenizer.tokenizer.save_pretrained(draft)
    (out / MODEL_CONFIG).unlink(missing_ok=True)
    shutil.copytree(draft, out, ignore=lambda *_: [MODEL_CONFIG], copy_function=os.replace, dirs_exist_ok=True)
    (draft / MODEL_CONFIG).replace(out / MODEL_CONFIG)
    shutil.rmtree(draft)
