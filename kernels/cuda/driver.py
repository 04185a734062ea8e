"""Loads and launches kernels through the CUDA driver, on torch's context and current stream."""

import ctypes
import functools
import re
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels.cuda import compiler
from moe_mx.kernels.registry import KernelUnavailable

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.uint8: "e4m3",
    torch.int32: "int",
    torch.int64: "i64",
}
MAP_TYPES = {torch.uint8: "UINT8", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32"}


class Entry(NamedTuple):
    """A `__global__` function of csrc/."""

    file: str
    function: str
    threads: int
    shared_bytes: int = 0


class TensorMap(NamedTuple):
    """A 3D tensor for TMA to copy boxes of. Sizes run from the contiguous dimension outwards."""

    address: int
    dtype: torch.dtype
    sizes: tuple[int, int, int]
    byte_strides: tuple[int, int]
    box: tuple[int, int]


def _spell(argument: object) -> str:
    if isinstance(argument, torch.dtype):
        return C_TYPES[argument]
    if isinstance(argument, Enum):
        return f"{type(argument).__name__}::{argument.name}"
    return "Region::NONE" if argument is None else str(argument).lower()


def instance_name(entry: Entry, template: tuple[object, ...]) -> str:
    return f"{entry.function}<{', '.join(map(_spell, template))}>" if template else entry.function


def parameter_types(entry: Entry) -> tuple[Any, ...]:
    """Read from the source, where each parameter is a pointer, an i64, an int or a TensorMap."""
    (parameters,) = re.findall(rf"\nvoid {entry.function}\((.*?)\)", compiler.sources()[entry.file].decode(), re.DOTALL)
    by_name = {"TensorMap": None, "i64": ctypes.c_longlong, "int": ctypes.c_int}
    return tuple(ctypes.c_void_p if "*" in each else by_name[each.split()[-2]] for each in parameters.split(","))


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0] == _cuda().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA ran out of memory while moe_mx tried to {action}")
    if result[0]:
        raise RuntimeError(f"moe_mx could not {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _context(index: int) -> Any:
    device = _checked(_cuda().cuDeviceGet(index), "find the GPU")
    return _checked(_cuda().cuDevicePrimaryCtxRetain(device), "open the GPU")


@functools.cache
def _load(entry: Entry, template: tuple[object, ...], index: int) -> tuple[Any, tuple[Any, ...]]:
    cuda, name = _cuda(), instance_name(entry, template)
    symbol, cubin = compiler.build(entry.file, name)
    loaded = cuda.cuModuleLoadData(cubin)
    if loaded[0] in (cuda.CUresult.CUDA_ERROR_INVALID_IMAGE, cuda.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU):
        raise KernelUnavailable(f"the driver refuses what NVRTC built ({loaded[0].name}); it may be older than NVRTC")
    function = _checked(cuda.cuModuleGetFunction(_checked(loaded, f"load {name}"), symbol), f"load {name}")
    if entry.shared_bytes:
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(function, limit, entry.shared_bytes), f"give {name} its shared memory")
    return function, parameter_types(entry)


@functools.lru_cache(maxsize=4096)
def _encode(tensor: TensorMap) -> Any:
    """Boxes whose rows are 128 bytes are swizzled. The map of an empty tensor is blank, as no kernel uses it."""
    cuda = _cuda()
    if 0 in tensor.sizes:
        return cuda.CUtensorMap()
    swizzle = "128B" if tensor.box[0] * tensor.dtype.itemsize == 128 else "NONE"
    result = cuda.cuTensorMapEncodeTiled(
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{MAP_TYPES[tensor.dtype]}"),
        3,
        tensor.address,
        [cuda.cuuint64_t(size) for size in tensor.sizes],
        [cuda.cuuint64_t(stride) for stride in tensor.byte_strides],
        [cuda.cuuint32_t(size) for size in (*tensor.box, 1)],
        [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _checked(result, f"describe {tensor}")


def _launch(entry: Entry, template: tuple[object, ...], index: int, grid: tuple[int, int], arguments: Any) -> None:
    cuda = _cuda()
    # A thread may have no context yet, or another GPU's.
    result = cuda.cuCtxPushCurrent(_context(index))
    if result[0]:
        _checked(result, "select the GPU")
    try:
        function, types = _load(entry, template, index)
        stream = torch._C._cuda_getCurrentRawStream(index)
        values = tuple(
            [
                each
                if type(each) is int
                else 0
                if each is None
                else _encode(each)
                if type(each) is TensorMap
                else each.data_ptr()
                for each in arguments
            ]
        )
        result = cuda.cuLaunchKernel(
            function, *grid, 1, entry.threads, 1, 1, entry.shared_bytes, stream, (values, types), 0
        )
        if result[0]:
            _checked(result, f"launch {instance_name(entry, template)}")
    finally:
        cuda.cuCtxPopCurrent()


def launch(
    entry: Entry,
    template: tuple[object, ...],
    on: Tensor,
    grid: int | tuple[int, int],
    *arguments: Tensor | TensorMap | int | None,
) -> None:
    """Runs `entry<template>` on the device of `on`. An empty grid runs nothing, and None is a null pointer."""
    grid = (grid, 1) if isinstance(grid, int) else grid
    if grid[0] and grid[1]:
        _launch(entry, template, on.get_device(), grid, arguments)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
