"""The disk cache of compiled kernels. Any number of processes may share it, and none depends on it.

An entry is named by the hash of all that went into it, and holds the hash of its contents and then the contents.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from moe_mx.files import replacing
from moe_mx.kernels.registry import warn_once

VERSION = "v1"
DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("MOE_MX_CACHE"):
        return Path(os.path.expanduser(chosen)) / VERSION
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "moe_mx" / VERSION


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
        return entry[DIGEST_BYTES:]
    warn_once("damaged cache", f"the kernel cache in {path.parent} has damaged files, which will be built again")
    return None


def _write(path: Path, contents: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(contents).digest() + contents)
    except OSError as error:
        warn_once(
            "unwritable cache",
            f"cannot write to the kernel cache in {path.parent} ({error.strerror}), so each process will compile "
            "its own kernels. Set MOE_MX_CACHE to a folder with room.",
        )


def fetch(recipe: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this recipe, now or in any earlier process."""
    path = folder() / hashlib.sha256(recipe.encode()).hexdigest()
    contents = _read(path)
    if contents is None:
        contents = make()
        _write(path, contents)
    return contents
