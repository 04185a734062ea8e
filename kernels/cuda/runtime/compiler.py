"""Compiles the kernels of csrc/ with NVRTC, which needs no GPU and no CUDA toolkit."""

import functools
from pathlib import Path
from typing import Any

from moe_mx.kernels.cuda.runtime import cache
from moe_mx.kernels.registry import KernelUnavailable

FLAGS = ("--gpu-architecture=sm_90a", "--std=c++17", "--generate-line-info", "--device-as-default-execution-space")


@functools.cache
def sources() -> dict[str, bytes]:
    folder = Path(__file__).parents[3] / "csrc"
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.glob("*/*.cu*"))}


@functools.cache
def missing() -> str | None:
    """What keeps this machine from compiling, if anything."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC did not load ({str(error).partition(chr(10))[0]}); install cuda-bindings and nvidia-cuda-nvrtc"
    return None if major >= 12 else f"NVRTC is version {major}.{minor}, and the kernels need 12 or later"


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise KernelUnavailable(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _compile(file: str, name: str) -> bytes:
    """Returns the kernel's symbol, a zero byte and the cubin."""
    from cuda.bindings import nvrtc

    texts, paths = list(sources().values()), [path.encode() for path in sources()]
    program = _checked(nvrtc.nvrtcCreateProgram(f'#include "{file}"'.encode(), b"moe_mx", len(paths), texts, paths))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(FLAGS), [flag.encode() for flag in FLAGS])
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelUnavailable(f"NVRTC could not compile {name}: {log[:-1].decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return _checked(nvrtc.nvrtcGetLoweredName(program, name.encode())) + b"\0" + cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(file: str, name: str) -> tuple[bytes, bytes]:
    """The symbol and the cubin of a kernel. `name` includes its template arguments."""
    if reason := missing():
        raise KernelUnavailable(reason)
    from cuda.bindings import nvrtc

    recipe = repr((file, name, FLAGS, nvrtc.nvrtcVersion()[1:], sources()))
    symbol, _, cubin = cache.fetch(recipe, lambda: _compile(file, name)).partition(b"\0")
    return symbol, cubin
