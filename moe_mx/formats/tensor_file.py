"""The file of one `MXTensor`: safetensors with uint8 "data" and "scales", described by JSON in the metadata."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from moe_mx.files import replacing

KEY = "moe_mx.MXTensor"
VERSION = 1


def write(path: str | os.PathLike[str], data: Tensor, scales: Tensor, facts: Mapping[str, object]) -> None:
    tensors = {"data": data.cpu().contiguous(), "scales": scales.cpu().contiguous()}
    content = save(tensors, {KEY: json.dumps({"version": VERSION, **facts})})
    try:
        with replacing(Path(path).resolve()) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    """Yields data, scales and facts. Whatever is wrong with them, here or in the caller, is blamed on the file."""
    open(path, "rb").close()  # for Python's own error if it is missing or a folder
    try:
        with safe_open(path, "pt") as file:
            if KEY not in (file.metadata() or {}):
                raise ValueError("MXTensor.save did not write it; wrap other tools' tensors in MXTensor(data, scales)")
            facts = json.loads(file.metadata()[KEY])
            if facts["version"] != VERSION:
                raise ValueError(f"it has version {facts['version']}, and this moe_mx reads {VERSION}: upgrade moe_mx")
            # Copies, since safetensors maps the file and another program may rewrite it.
            yield file.get_tensor("data").clone(), file.get_tensor("scales").clone(), facts
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = f"its description lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load {os.fspath(path)} as an MXTensor: {cause}") from error
