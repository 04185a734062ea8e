"""The safetensors files of a transformers checkpoint, read a few tensors at a time."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Header(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}): download or copy it again") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}): it must be JSON") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it holds a {type(content).__name__}, but must hold an object")
    return content


def _read_index(path: Path) -> dict[str, str]:
    names = read_json(path).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError(f"{path} is damaged: it must have a weight_map from tensors to shards")
    if any(Path(name).name != name for name in names.values()):
        raise ValueError(f"{path} is damaged: it names a file outside its folder")
    return names


class Shards:
    """`find` gives the path of one of the checkpoint's files, or None if it has no such file."""

    def __init__(self, source: str, find: Callable[[str], Path | None]) -> None:
        self.headers: dict[str, Header] = {}
        self._open: dict[Path, Any] = {}
        self._lock = threading.Lock()  # transformers reads from several threads
        index = None if find(SINGLE) else find(INDEX)
        listed = _read_index(index) if index else {}
        for name in sorted(set(listed.values())) if index else [SINGLE]:
            if (path := find(name)) is None:
                wanted = f"{name}, which {INDEX} lists" if index else f"{SINGLE} or {INDEX}"
                raise ValueError(f"{source} has no {wanted}")
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    tensor = file.get_slice(key)
                    self.headers[key] = Header(path, tuple(tensor.get_shape()), tensor.get_dtype())
        if lost := next((key for key in listed if key not in self.headers), None):
            raise ValueError(f"{lost} is missing from {listed[lost]} in {source}, where {INDEX} lists it")

    def read(self, key: str, part: slice | None = None) -> Tensor:
        path = self.headers[key].path
        with self._lock:
            file = self._open.get(path) or self._open.setdefault(path, _open(path))
        return file.get_tensor(key) if part is None else file.get_slice(key)[part]

    def release(self) -> None:
        """Unmaps the files, so that what has been read stops counting as this process's memory."""
        self._open.clear()
