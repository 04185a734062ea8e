"""The checkpoint that a model was loaded from, for what it holds beside the model: files, towers and other tensors."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from moe_mx.integrations.checkpoints.schemes import Scheme
from moe_mx.integrations.checkpoints.shards import INDEX, SINGLE, Shards, read_json
from moe_mx.integrations.checkpoints.tensors import stored_tensors
from moe_mx.kernels.operands import BLOCK, TILE

# A folder that has a file of one of the first two kinds replaces all of that kind, as they only work together.
TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json"),
)
TEMPLATES = ("chat_template*", "additional_chat_templates/*")
OTHERS = ("*processor*.json", "audio_tokenizer*", "spk_dict.pt", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")


def _files(folder: Path, patterns: Collection[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def copy_companions(source: Path, target: Path) -> None:
    """Copies the tokenizer, the templates and the processor, over any that `target` has."""
    settings = source / "tokenizer_config.json"
    inline_template = settings.is_file() and read_json(settings).get("chat_template")
    vocabulary = any(path != settings for path in _files(source, TOKENIZER))
    for kind, replaced in ((TOKENIZER, vocabulary), (TEMPLATES, inline_template or _files(source, TEMPLATES))):
        for path in _files(target, kind) if replaced else ():
            path.unlink()
    for path in _files(source, (*TOKENIZER, *TEMPLATES, *OTHERS)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _cached_weights(name: str) -> dict[Path, frozenset[str]]:
    """For each revision of a model of the Hub that has weights in the cache, the hashes that name their files."""
    snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    folders = sorted(config.parent for config in snapshots.glob("*/config.json"))
    found = {each: frozenset(path.resolve().name for path in _files(each, ["*.safetensors"])) for each in folders}
    return {folder: hashes for folder, hashes in found.items() if hashes}


@dataclass
class Origin:
    name: str
    folder: Path

    @classmethod
    def of(cls, name: str) -> "Origin | None":
        """name: a folder, or a model of the Hub that is in its cache. This asks no server."""
        if (Path(name) / "config.json").is_file():
            return cls(name, Path(name))
        try:
            cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        except ValueError:  # no repository has such a name
            return None
        return cls(name, Path(cached).parent) if isinstance(cached, str) else None

    @classmethod
    def of_model(cls, model: Any) -> "Origin | None":
        """A name alone does not tell the revision, the subfolder or the cache, so loading notes the folder."""
        name, folder = getattr(model, "moe_mx_origin", (None, ""))
        if name == model.name_or_path and Path(folder, "config.json").is_file():
            return cls(name, Path(folder))
        if not (name := model.name_or_path):
            return None
        main, revisions = cls.of(name), {} if Path(name).is_dir() else _cached_weights(name)
        if len(set(revisions.values())) > 1:
            raise ValueError(
                f"the cache has revisions of {name} with different weights, and from_pretrained does not record which "
                "one it loaded. Set model.name_or_path to that one's folder, or load with moe_mx.load_pretrained: "
                + ", ".join(map(str, revisions))
            )
        return cls(name, min(revisions)) if revisions and not (main and main.folder in revisions) else main

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @cached_property
    def shards(self) -> Shards | None:
        if not (self._find(SINGLE) or self._find(INDEX)):
            return None
        return Shards(self.name, self._find)

    def _find(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def part_that_is(self, model_type: str) -> str | None:
        """The key of the sub-config that describes a model of this type, if the checkpoint is of a larger one."""
        parts = (key for key, x in self.config.items() if isinstance(x, dict) and x.get("model_type") == model_type)
        return None if self.config.get("model_type") == model_type else next(parts, None)

    def export_format(self) -> str | None:
        """The format of the exports whose tensors are of the same kinds as these, if there is one."""
        settings = self.config.get("quantization_config")
        if not settings:
            return "bf16"
        headers = self.shards.headers if self.shards else {}
        if any(header.dtype in ("F8_E4M3", "U8", "I8") and ".experts." not in key for key, header in headers.items()):
            return None
        if "mxfp4" in (settings.get("quant_method"), str(settings.get("format")).removesuffix("-pack-quantized")):
            return "e2m1"
        blocks = {("fp8", TILE, TILE): "e4m3", ("mxfp8", 1, BLOCK): "mxfp8"}
        return blocks.get((settings.get("quant_method"), *(settings.get("weight_block_size") or ())))

    def fetch_companions(self) -> str | None:
        """Loading a model of the Hub fetches only its weights. Returns the cause if the rest cannot be had."""
        if self.folder.parts[-3:-1] == (f"models--{self.name.replace('/', '--')}", "snapshots"):
            place: dict[str, Any] = {"revision": self.folder.name, "cache_dir": self.folder.parents[2]}
            try:
                huggingface_hub.snapshot_download(self.name, allow_patterns=[*TOKENIZER, *TEMPLATES, *OTHERS], **place)
            except OSError as error:
                return str(error)
        return None

    def floats(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """These tensors as they are, or as bfloat16 if they are codes, which the export's config would misdescribe."""
        if not keys:
            return
        shards, scheme = Shards(self.name, self._find), Scheme(self.name)
        for config in (self.config, self.config.get("text_config") or {}):
            if settings := config.get("quantization_config"):
                scheme.add(settings)
        shards.headers = {key: shards.headers[key] for key in keys}
        for key, stored in stored_tensors(shards, scheme).items():
            yield key, stored[...] if stored.layout is None else stored[...].to(torch.bfloat16)
