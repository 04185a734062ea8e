"""Loading a Hugging Face model and its tokenizer. No pickle is read, and no code of the model's own is run."""

import contextlib
import copy
import functools
import hashlib
import json
import string
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from moe_mx.errors import UsageError, require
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
            from moe_mx.integrations.checkpoints.loading import refuse_adapter

            refuse_adapter(name)
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.folder = Path(transformers.utils.cached_file(name, "config.json")).parent
        if not hasattr(self.config.get_text_config(), "vocab_size"):
            raise UsageError(f"--model {name} is a {self.config.model_type}, but must be a language model")
        scheme = getattr(self.config, "quantization_config", None) or ""
        self.quantized = bool(scheme)
        is_mxfp4 = "mxfp4" in str(scheme) or getattr(self.config, "expert_dtype", None) == "fp4"
        self.code_bytes = 17 / 32 if is_mxfp4 else 1  # of a frozen expert's weight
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
        """Returns a plain model of floats in host memory, and the names of its tensors that the files lack."""
        with self._loading("weights") as transformers:
            if self.quantized or type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                model, report = load_pretrained(self.name, trainable=True, dtype=dtype), {}
                unconvert(model)
            else:
                model, report = transformers.AutoModelForCausalLM.from_pretrained(
                    self.name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
                )
        return model, list(report.get("missing_keys", ()))

    def load_converted(self, **options: Any) -> Any:
        with self._loading("weights"):
            return load_pretrained(self.name, **options)

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[Any]:
        require("finetune", "transformers")
        import transformers

        try:
            yield transformers
        except (OSError, ValueError, RecursionError, SafetensorError) as error:
            raise UsageError(f"cannot load the {what} of --model {self.name}: {error}") from None


def fingerprint(files: Sequence[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(bytes.fromhex("".join(pool.map(file_checksum, files)))).hexdigest()[:16]


def few(names: Collection[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + f" and {len(names) - most} more" * (len(names) > most)
