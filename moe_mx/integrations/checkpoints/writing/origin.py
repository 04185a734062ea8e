"""The checkpoint that a model was loaded from, for what it holds beside the model: files, towers and other tensors."""

import filecmp
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from moe_mx.integrations.checkpoints.schemes import Scheme
from moe_mx.integrations.checkpoints.shards import INDEX, SINGLE, Shards, read_json
from moe_mx.integrations.checkpoints.tensors import Stored, stored_tensors
from moe_mx.integrations.checkpoints.writing.companions import ALL, FOR_INPUTS, companions, files_in, has_vocabulary
from moe_mx.kernels.operands import BLOCK, TILE


def note_origin(model: Any, folder: Path) -> None:
    """`name_or_path` alone does not tell the revision, the subfolder or the cache."""
    model.moe_mx_origin = model.name_or_path, str(folder.absolute())


@dataclass
class Origin:
    name: str
    folder: Path
    rivals: list["Origin"] = field(default_factory=list)  # other checkpoints that the model may have come from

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
        """`from_pretrained` records only the name, so each of its revisions and subfolders that loads is a rival."""
        name, folder = getattr(model, "moe_mx_origin", (None, ""))
        if name == model.name_or_path and Path(folder, "config.json").is_file():
            return cls(name, Path(folder))
        if not (name := model.name_or_path):
            return None
        main = cls.of(name)
        snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        roots = [Path(name)] if Path(name).is_dir() else sorted(snapshots.glob("*"))
        places = "config.json", "*/config.json", "*/*/config.json"
        near = (cls(name, path.parent) for root in roots for path in files_in(root, places).values())
        found = [each for each in near if each._can_load(model.config.model_type)]
        origin = min((each for each in found if each.folder in roots), key=lambda each: each != main, default=main)
        if origin:
            origin.rivals = [each for each in found if each is not origin]
        return origin

    def _can_load(self, model_type: str) -> bool:
        try:
            return self.describes(model_type) and self.shards is not None
        except ValueError:  # as after a download that was cut short
            return False

    def _doubt(self, rival: "Origin", what: object, cure: str) -> ValueError:
        return ValueError(
            f"{what} differs between {self.folder} and {rival.folder}, and from_pretrained does not record which "
            f"revision or subfolder of {self.name} it loaded. {cure}, or load with moe_mx.load_pretrained"
        )

    def check_files(self, given: Path | None) -> None:
        """Raises if a rival would give the export another tokenizer, template or processor."""
        own = companions(self.folder, given, FOR_INPUTS)
        for rival in self.rivals:
            rival.fetch_companions()
            for name, path in companions(rival.folder, given, FOR_INPUTS).items():
                if name in own and not filecmp.cmp(own[name], path, shallow=False):
                    raise self._doubt(
                        rival, name, "Pass the tokenizer or processor that you trained with as tokenizer="
                    )

    def check_vocabulary(self, given: Path | None, size: int | None) -> None:
        """Raises if a model of `size` tokens would get the tokenizer that it had before it was resized."""
        old = (self.config.get("text_config") or self.config).get("vocab_size", size)
        if old != size and has_vocabulary(self.folder) and not has_vocabulary(given):
            raise ValueError(
                f"the model was resized from {old} to {size} tokens, so the tokenizer of {self.name} may lack some. "
                "Pass the one that you trained with as tokenizer=, or for moe-mx export save it in the adapter's folder"
            )

    def check_tensors(self, unloaded: Callable[["Origin"], list[str]]) -> None:
        """Raises if a rival holds a tensor beside the model that this checkpoint lacks, or has another value for."""
        for rival in self.rivals:
            if rival._weight_files() != self._weight_files() and (theirs := rival._stored(unloaded(rival))):
                own = self._stored(unloaded(self))
                for key, stored in theirs.items():
                    if key not in own or not torch.equal(_floats(own[key]), _floats(stored)):
                        cure = "Set model.name_or_path to that folder, which must hold no other checkpoint"
                        raise self._doubt(rival, key, cure)

    def _weight_files(self) -> set[Path]:
        """The cache links each revision's files to one copy of each content."""
        return {path.resolve() for path in self.folder.glob("*.safetensors")}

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

    def describes(self, model_type: str) -> bool:
        return self.config.get("model_type") == model_type or self.part_that_is(model_type) is not None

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
                huggingface_hub.snapshot_download(self.name, allow_patterns=list(ALL), **place)
            except OSError as error:
                return str(error)
        return None

    def _stored(self, keys: Collection[str]) -> dict[str, Stored]:
        if not keys:
            return {}
        shards, scheme = Shards(self.name, self._find), Scheme(self.name)
        for config in (self.config, self.config.get("text_config") or {}):
            if settings := config.get("quantization_config"):
                scheme.add(settings)
        shards.headers = {key: shards.headers[key] for key in keys}
        return stored_tensors(shards, scheme)

    def floats(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        return ((key, _floats(stored)) for key, stored in self._stored(keys).items())


def _floats(stored: Stored) -> Tensor:
    """Codes become bfloat16, as the export's config would misdescribe them."""
    return stored[...] if stored.layout is None else stored[...].to(torch.bfloat16)
