"""Loading a Hugging Face model and its tokenizer. No pickle is read, and no code of the model's own is run."""

import contextlib
import copy
import functools
import hashlib
import json
import re
import string
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open

from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.integrations.checkpoints.api import load_pretrained
from moe_mx.integrations.conversion import unconvert
from moe_mx.parallel.checkpoint.index import file_checksum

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
GENERATION = "generation_config.json"
MODEL_FILES = ("config.json", GENERATION, "model*.safetensors", "model.safetensors.index.json")


class Pretrained:
    """name: a folder, or a name on the Hub."""

    def __init__(self, name: str) -> None:
        self.name, self.full_name = name, str(Path(name).resolve()) if Path(name).is_dir() else name
        with self._loading("config") as transformers:
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.folder = Path(transformers.utils.cached_file(name, "config.json")).parent
        if not hasattr(self.config.get_text_config(), "vocab_size"):
            raise UsageError(f"--model {name} is a {self.config.model_type}, but must be a language model")
        self.quantized = bool(getattr(self.config, "quantization_config", None))
        with self._loading("tokenizer") as transformers:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not self.tokenizer(string.printable, add_special_tokens=False)["input_ids"]:
            raise UsageError(f"--model {name} has no tokenizer; save one into its folder")
        with self._loading("generation config") as transformers:
            file = transformers.utils.cached_file(name, GENERATION, _raise_exceptions_for_missing_entries=False)
            made = transformers.GenerationConfig.from_model_config(self.config).to_json_string() if not file else ""
            self.generation: bytes = Path(file).read_bytes() if file else made.encode()
            ends = json.loads(self.generation).get("eos_token_id")
        self.stops: list[int] = [] if ends is None else [ends] if isinstance(ends, int) else ends  # of generation

    def files(self, patterns: Sequence[str]) -> list[Path]:
        """Of a model on the Hub, only those that have been downloaded."""
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})

    def outlines(self) -> list[Any]:
        """The model on the meta device. If it has towers, then also its text model, where transformers has one."""
        with self._loading("config") as transformers, torch.device("meta"):
            config, causal = copy.deepcopy(self.config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            text = config.get_text_config()
            named = (getattr(transformers, name, None) for name in config.architectures or ())
            whole = [cls(config) for cls in named if text is not config and cls and cls.config_class is type(config)]
            if whole and type(config) not in causal:
                return whole[:1]
            alone = whole or type(text) in causal
            return [*whole[:1], transformers.AutoModelForCausalLM.from_config(text if alone else config)]

    def download(self) -> None:
        if Path(self.name).is_dir():
            return
        with self._loading("weights") as transformers:
            fetch = functools.partial(transformers.utils.cached_file, _raise_exceptions_for_missing_entries=False)
            if index := fetch(self.name, "model.safetensors.index.json"):
                transformers.utils.hub.get_checkpoint_shard_files(self.name, index)
            else:
                transformers.utils.cached_file(self.name, "model.safetensors")

    def load(self, dtype: torch.dtype) -> tuple[Any, list[str]]:
        """Returns a plain model of floats in host memory, and notes on how it differs from the files."""
        with self._loading("weights") as transformers:
            if self.quantized:
                model, report = load_pretrained(self.name, trainable=True, dtype=dtype), {}
                unconvert(model)
            else:
                model, report = transformers.AutoModelForCausalLM.from_pretrained(
                    self.name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
                )
        notes = ["the quantized weights of --model are expanded to floats; --lora keeps the experts"] * self.quantized
        if unused := {*report.get("unexpected_keys", ()), *self._passed_over(model)}:
            notes.append(f"the result will lack tensors of --model that transformers does not load: {few(unused)}")
        if missing := report.get("missing_keys"):
            notes.append(f"--model lacks tensors, which start from random values: {few(missing)}")
        return model, notes

    def load_quantized(self, dtype: torch.dtype, device: torch.device, config: Config) -> Any:
        """A converted model on `device`, whose experts are frozen codes: those that are published, or else e4m3."""
        with self._loading("weights"):
            format: Literal["e4m3"] | None = None if self.quantized else "e4m3"
            return load_pretrained(self.name, format=format, dtype=dtype, device_map=device, config=config)

    def _passed_over(self, model: Any) -> list[str]:
        """The stored tensors that the model's class skips in silence, such as those of multi-token prediction."""
        names, patterns = [], model._keys_to_ignore_on_load_unexpected or ()
        for path in self.files(["model*.safetensors"]):
            with safe_open(path, "pt") as file:
                names += [name for name in file.keys() if any(re.search(p, name) for p in patterns)]  # noqa: SIM118
        loaded = model.state_dict()
        return [name for name in names if name not in loaded]

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[Any]:
        try:
            import transformers
        except ImportError:
            raise UsageError("finetune needs transformers: pip install 'transformers>=5.17'") from None
        try:
            yield transformers
        except (OSError, ValueError, RecursionError, SafetensorError) as error:
            raise UsageError(f"cannot load the {what} of --model {self.name}: {error}") from None


def fingerprint(files: Sequence[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(bytes.fromhex("".join(pool.map(file_checksum, files)))).hexdigest()[:16]


def few(names: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + f" and {len(names) - most} more" * (len(names) > most)
