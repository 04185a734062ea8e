"""Writes tensors as the safetensors files of a checkpoint."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from moe_mx.integrations.checkpoints.shards import INDEX, SINGLE

SHARD_BYTES = 4 << 30


class ShardWriter:
    """Holds one shard in host memory at a time. The files are `<stem>-00001-of-00002.safetensors` and so on."""

    def __init__(self, folder: Path, stem: str, limit: int) -> None:
        self.folder, self.stem, self.limit = folder, stem, limit
        self.shards: list[list[str]] = []
        self.pending: dict[str, Tensor] = {}
        self.total = self.size = 0
        self.files: dict[str, str] = {}  # of each tensor, once the writer is closed

    def add(self, key: str, tensor: Tensor) -> None:
        if self.pending and self.size + tensor.nbytes > self.limit:
            self._flush()
        self.pending[key] = tensor.to("cpu", copy=True)  # safetensors refuses tensors that share memory
        self.size, self.total = self.size + tensor.nbytes, self.total + tensor.nbytes

    def _draft(self, number: int) -> Path:
        return self.folder / f"{self.stem}.{number}"

    def _flush(self) -> None:
        path = self._draft(len(self.shards))
        path.parent.mkdir(exist_ok=True)
        save_file(self.pending, path, {"format": "pt"})
        self.shards.append(list(self.pending))
        self.pending, self.size = {}, 0

    def close(self) -> None:
        self._flush()
        for number, keys in enumerate(self.shards):
            name = f"{self.stem}-{number + 1:05}-of-{len(self.shards):05}.safetensors"
            self._draft(number).rename(self.folder / name)
            self.files |= dict.fromkeys(keys, name)


def write_index(writers: Sequence[ShardWriter], name: str = INDEX) -> None:
    """Lists the tensors of closed writers. A single file needs no list, only the usual name."""
    folder, files = writers[0].folder, {key: file for writer in writers for key, file in writer.files.items()}
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / SINGLE)
        return
    index = {"metadata": {"total_size": sum(writer.total for writer in writers)}, "weight_map": files}
    (folder / name).write_text(json.dumps(index, indent=2), encoding="utf-8")
