"""Replays recorded launches from one block of memory that holds their structs."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_mx.kernels.cuda.runtime import driver
from moe_mx.kernels.cuda.runtime.arguments import MAP, POINTER
from moe_mx.kernels.operands import Counted, round_up
from moe_mx.kernels.registry import Launch, Places
from moe_mx.torch_internals import raw_stream

ALIGNMENT = 128  # of each struct; the driver wants a tensor map at a multiple of 64 bytes


class Program:
    """Call it with the addresses of the buffers that `places` name, a token count, and the count it was recorded at."""

    def __init__(self, launches: Sequence[Launch], places: Places) -> None:
        calls: list[driver.Call] = [launch.call for launch in launches]
        sizes = [round_up(call.layout.packer.size, ALIGNMENT) for call in calls]
        self.index, self.lock = calls[0].device, threading.Lock()
        self.block = np.zeros((ALIGNMENT + sum(sizes)) // 8, np.uint64)
        self.structs = (ctypes.c_uint64 * len(calls))()  # the driver takes the address of a struct's address
        self.kernels: list[tuple[Any, ...]] = []
        self.maps: list[tuple[Any, int, int]] = []  # each with its place
        self.counts: list[tuple[Any, int]] = []  # each field with its recorded value
        pointers: list[tuple[int, int, int]] = []  # each as its word of the block, and its place

        base, next_place = self.block.ctypes.data, iter(places)
        start = round_up(base, ALIGNMENT)
        for number, (call, size) in enumerate(zip(calls, sizes, strict=True)):
            ctypes.memmove(start, call.packed(), call.layout.packer.size)
            self.structs[number] = start
            self.kernels.append((call.kernel, ctypes.addressof(self.structs) + 8 * number))
            for (_, code, offset), value in zip(call.layout.leaves, call.values, strict=True):
                place = next(next_place) if code in (POINTER, MAP) else None
                if place and code == POINTER:
                    pointers.append(((start + offset - base) // 8, *place))
                elif place and 0 not in value.sizes:
                    self.maps.append((driver.api().CUtensorMap(_ptr=start + offset), *place))
                elif isinstance(value, Counted):
                    field = {"i": ctypes.c_int32, "q": ctypes.c_int64}[code].from_address(start + offset)
                    self.counts.append((field, int(value)))
            start += size
        self.words, self.buffers, offsets = np.array(pointers, np.int64).reshape(-1, 3).T.copy()
        self.offsets = offsets.astype(np.uint64)

    def _launch(self, addresses: tuple[int, ...], count: int, capacity: int) -> None:
        cuda, stream = driver.api(), raw_stream(self.index)
        with self.lock:
            self.block[self.words] = np.array(addresses, np.uint64)[self.buffers] + self.offsets
            for field, value in self.counts:
                field.value = value * count // capacity
            for tensor_map, buffer, offset in self.maps:
                if (result := cuda.cuTensorMapReplaceAddress(tensor_map, addresses[buffer] + offset))[0]:
                    driver.checked(result, "point a tensor map at its tensor")
            for kernel, arguments in self.kernels:
                if (result := cuda.cuLaunchKernel(*kernel, stream, arguments, 0))[0]:
                    driver.checked(result, "launch a planned kernel")

    def __call__(self, addresses: tuple[int, ...], count: int, capacity: int) -> None:
        driver.in_context(self.index, self._launch, addresses, count, capacity)
