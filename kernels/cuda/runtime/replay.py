"""Replays recorded launches from one block of memory that holds their structs."""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_mx.kernels.cuda.runtime import driver
from moe_mx.kernels.cuda.runtime.arguments import MAP, POINTER
from moe_mx.kernels.operands import Counted, round_up
from moe_mx.kernels.registry import Launch, Places
from moe_mx.torch_internals import raw_stream

ALIGNMENT = 128  # of each struct; the driver wants a tensor map at a multiple of 64 bytes


@dataclass(slots=True)
class _Uses:
    """Where the structs point into one buffer, each with its offset in that buffer."""

    pointers: list[tuple[int, int]] = field(default_factory=list)  # as words of the block
    maps: list[tuple[Any, int]] = field(default_factory=list)
    address: int | None = None  # of the buffer that they all point into now


class Program:
    """Call it with the addresses of the buffers that `places` name, a token count, and the count it was recorded at."""

    def __init__(self, launches: Sequence[Launch], places: Places) -> None:
        calls: list[driver.Call] = [launch.call for launch in launches]
        sizes = [round_up(call.layout.packer.size, ALIGNMENT) for call in calls]
        self.index, self.lock = calls[0].device, threading.Lock()
        self.block = ctypes.create_string_buffer(ALIGNMENT + sum(sizes))
        self.words = memoryview(self.block).cast("B").cast("Q")
        self.structs = (ctypes.c_uint64 * len(calls))()  # the driver takes the address of a struct's address
        self.kernels: list[tuple[Any, ...]] = []
        self.uses: dict[int, _Uses] = defaultdict(_Uses)  # of each buffer
        self.counts: list[tuple[Any, int]] = []  # each field with its recorded value

        base, next_place = ctypes.addressof(self.block), iter(places)
        start = round_up(base, ALIGNMENT)
        for position, (call, size) in enumerate(zip(calls, sizes, strict=True)):
            ctypes.memmove(start, call.packed(), call.layout.packer.size)
            self.structs[position] = start
            self.kernels.append((call.kernel, ctypes.addressof(self.structs) + 8 * position))
            for (_, code, offset), value in zip(call.layout.leaves, call.values, strict=True):
                place = next(next_place) if code in (POINTER, MAP) else None
                if place and code == POINTER:
                    self.uses[place[0]].pointers.append(((start + offset - base) // 8, place[1]))
                elif place and 0 not in value.sizes:
                    self.uses[place[0]].maps.append((driver.api().CUtensorMap(_ptr=start + offset), place[1]))
                elif isinstance(value, Counted):
                    number = {"i": ctypes.c_int32, "q": ctypes.c_int64}[code].from_address(start + offset)
                    self.counts.append((number, int(value)))
            start += size

    def _launch(self, addresses: tuple[int, ...], count: int, capacity: int) -> None:
        cuda, stream, words = driver.api(), raw_stream(self.index), self.words
        with self.lock:
            for buffer, uses in self.uses.items():
                if (address := addresses[buffer]) != uses.address:
                    uses.address = None
                    for word, offset in uses.pointers:
                        words[word] = address + offset
                    for tensor_map, offset in uses.maps:
                        if (result := cuda.cuTensorMapReplaceAddress(tensor_map, address + offset))[0]:
                            driver.checked(result, "point a tensor map at its tensor")
                    uses.address = address
            for number, value in self.counts:
                number.value = value * count // capacity
            for kernel, arguments in self.kernels:
                if (result := cuda.cuLaunchKernel(*kernel, stream, arguments, 0))[0]:
                    driver.checked(result, "launch a planned kernel")

    def __call__(self, addresses: tuple[int, ...], count: int, capacity: int) -> None:
        driver.in_context(self.index, self._launch, addresses, count, capacity)
