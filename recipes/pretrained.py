"""Loading a Hugging Face model and its tokenizer. No pickle is read, and no code of the model's own is run."""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from moe_mx.errors import UsageError

TOKENIZER_FILES = (
    "tokenizer*.json",
    "*.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
)
MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json")


class Pretrained:
    """name: a folder, or a name on the Hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._loading("config") as transformers:
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.folder = Path(transformers.utils.cached_file(name, "config.json")).parent
        if not hasattr(self.config.get_text_config(), "vocab_size"):
            raise UsageError(f"--model {name} is a {self.config.model_type}, but must be a language model")
        self.quantized = bool(getattr(self.config, "quantization_config", None))
        with self._loading("tokenizer") as transformers:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not self.tokenizer("some text", add_special_tokens=False)["input_ids"]:
            raise UsageError(f"--model {name} has no tokenizer; save one into its folder")

    def files(self, patterns: Sequence[str]) -> list[Path]:
        """Of a model on the Hub, only those that have been downloaded."""
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})

    def download(self) -> None:
        if Path(self.name).is_dir():
            return
        with self._loading("weights") as transformers:
            fetch = functools.partial(transformers.utils.cached_file, _raise_exceptions_for_missing_entries=False)
            fetch(self.name, "generation_config.json")
            if index := fetch(self.name, "model.safetensors.index.json"):
                transformers.utils.hub.get_checkpoint_shard_files(self.name, index)
            else:
                transformers.utils.cached_file(self.name, "model.safetensors")

    def load(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """Returns the model in host memory, and notes on how it differs from the files."""
        with self._loading("weights") as transformers:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        differences = {
            "tensors of --model are not loaded by transformers, and the result will lack them": "unexpected_keys",
            "tensors are not in --model, and start from random values": "missing_keys",
        }
        return model, [
            f"{len(report[key])} {what}: {few(report[key])}" for what, key in differences.items() if report[key]
        ]

    def outline(self, dtype: torch.dtype) -> Any:
        """The model on the meta device."""
        with self._loading("config") as transformers, torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype, trust_remote_code=False)

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[Any]:
        try:
            import transformers
            from safetensors import SafetensorError
        except ImportError:
            raise UsageError("finetune needs transformers: pip install 'transformers>=5.17'") from None
        try:
            yield transformers
        except (OSError, ValueError, RecursionError, SafetensorError) as error:
            raise UsageError(f"cannot load the {what} of --model {self.name}: {error}") from None


def fingerprint(files: Sequence[Path]) -> str:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, files))).hexdigest()[:16]


def few(names: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + ", ..." * (len(names) > most)
