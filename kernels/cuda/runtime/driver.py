"""Loads and launches kernels through the CUDA driver, on torch's context and current stream."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels import registry
from moe_mx.kernels.cuda.runtime import compiler
from moe_mx.kernels.cuda.runtime.arguments import MAP, POINTER, Layout, layout_of
from moe_mx.kernels.registry import KernelUnavailable
from moe_mx.torch_internals import raw_stream

C_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "float",
    torch.uint8: "e4m3",
    torch.int32: "int",
    torch.int64: "i64",
}
MAP_TYPES = {torch.uint8: "UINT8", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16", torch.float32: "FLOAT32"}
UNUSABLE_IMAGE = ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_INVALID_SOURCE", "CUDA_ERROR_NO_BINARY_FOR_GPU")


class Entry(NamedTuple):
    """A `__global__` function of csrc/."""

    file: str
    function: str
    threads: int
    shared_bytes: int = 0
    sweeps: bool = False  # as in `registry.Launch`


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


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0] == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA ran out of memory while moe_mx tried to {action}")
    if result[0].name in UNUSABLE_IMAGE:  # a driver that loads lazily says so only when a function is asked for
        raise KernelUnavailable(f"the driver refuses what NVRTC built ({result[0].name}); it may be older than NVRTC")
    if result[0]:
        raise RuntimeError(f"moe_mx could not {action}: {result[0].name}")
    return result[-1]


@functools.cache
def _context(index: int) -> Any:
    device = checked(api().cuDeviceGet(index), "find the GPU")
    return checked(api().cuDevicePrimaryCtxRetain(device), "open the GPU")


@functools.cache
def load(entry: Entry, template: tuple[object, ...], index: int) -> Any:
    cuda, name = api(), instance_name(entry, template)
    symbol, cubin = compiler.build(entry.file, name)
    module = checked(cuda.cuModuleLoadData(cubin), f"load {name}")
    function = checked(cuda.cuModuleGetFunction(module, symbol), f"load {name}")
    if entry.shared_bytes:
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, limit, entry.shared_bytes), f"give {name} its shared memory")
    return function


@functools.lru_cache(maxsize=4096)
def encode(tensor: TensorMap) -> bytes:
    """A box's rows are 64 or 128 bytes, and swizzled. The map of an empty tensor is blank, as no kernel uses it."""
    cuda = api()
    if 0 in tensor.sizes:
        return b""
    swizzle = f"{tensor.box[0] * tensor.dtype.itemsize}B"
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
    encoded = checked(result, f"describe {tensor}")
    return ctypes.string_at(encoded.getPtr(), 128)


def in_context(index: int, run: Callable[..., None], *args: Any) -> None:
    """Runs it with a GPU's context current. A thread may have no context yet, or another GPU's."""
    cuda, context = api(), _context(index)
    if int(cuda.cuCtxGetCurrent()[1]) == int(context):
        return run(*args)
    checked(cuda.cuCtxPushCurrent(context), "select the GPU")
    try:
        run(*args)
    finally:
        cuda.cuCtxPopCurrent()


class Call(NamedTuple):
    """One launch. Its tensors have become their addresses."""

    kernel: tuple[Any, ...]  # the function, its grid, its block and its shared bytes
    device: int
    layout: Layout
    values: Sequence[Any]  # one for each leaf of the layout

    def packed(self) -> bytes:
        return self.layout.packer.pack(*[encode(each) if type(each) is TensorMap else each for each in self.values])


def _link(launches: Sequence[registry.Launch], places: registry.Places) -> registry.Program:
    from moe_mx.kernels.cuda.runtime.replay import Program  # which imports this module

    return Program(launches, places)


def _launch(
    entry: Entry, template: tuple[object, ...], index: int, grid: tuple[int, int], fields: dict[str, Any]
) -> None:
    layout = layout_of(entry.file, entry.function)
    values = [x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in layout.flatten(fields)]
    call = Call(
        (load(entry, template, index), *grid, 1, entry.threads, 1, 1, entry.shared_bytes), index, layout, values
    )
    if trace := registry.current_trace():
        pointers = (value for value, leaf in zip(values, layout.leaves, strict=True) if leaf.code in (POINTER, MAP))
        return trace.launched(
            registry.Launch(call, [getattr(each, "address", each) for each in pointers], _link, entry.sweeps)
        )
    packed = ctypes.c_char_p(call.packed())
    if (result := api().cuLaunchKernel(*call.kernel, raw_stream(index), ctypes.addressof(packed), 0))[0]:
        checked(result, f"launch {instance_name(entry, template)}")


def launch(
    entry: Entry, template: tuple[object, ...], on: Tensor, grid: int | tuple[int, int], /, **fields: Any
) -> None:
    """Runs `entry<template>` on the device of `on`, with the fields of its struct. Under a trace, it only records.

    An empty grid runs nothing, and None is a null pointer.
    """
    grid = (grid, 1) if isinstance(grid, int) else grid
    if grid[0] and grid[1]:
        in_context(on.get_device(), _launch, entry, template, on.get_device(), grid, fields)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
