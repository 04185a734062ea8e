"""Replays recorded launches from parameter blocks that are packed once, or as a graph if their addresses repeat."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from moe_mx.kernels.cuda import driver, graphs
from moe_mx.kernels.operands import round_up
from moe_mx.kernels.registry import Launch, Places

WORD, MAP_BYTES = 8, 128  # a scalar has a word to itself; a tensor map is aligned to its size


class Program:
    """Call it with the addresses of the buffers that `places` name."""

    def __init__(self, launches: Sequence[Launch], places: Places) -> None:
        calls: list[driver.Call] = [launch.call for launch in launches]
        count = sum(len(call.arguments) for call in calls)
        self.index, self.lock = calls[0].device, threading.Lock()
        # Launches that take the same address read it from the same word.
        self.places = [place for place in dict.fromkeys(places) if place]
        self.addresses = (ctypes.c_uint64 * (len(self.places) + 1))()  # the last stays null
        self.pack = struct.Struct(f"{len(self.places)}Q").pack_into
        self.constants = ctypes.create_string_buffer((count + 1) * MAP_BYTES)
        self.pointers = (ctypes.c_uint64 * count)()  # what the driver takes: the address of each argument
        self.maps: list[tuple[int, Any]] = []  # each with the index of its address
        self.calls: list[graphs.Kernel] = []

        indices = {place: index for index, place in enumerate([*self.places, None])}
        free, position, next_place = round_up(ctypes.addressof(self.constants), MAP_BYTES), 0, iter(places)
        for call in calls:
            function, types = driver.load(call.entry, call.template, call.device)
            shape = *call.grid, 1, call.entry.threads, 1, 1, call.entry.shared_bytes
            self.calls.append((function, shape, ctypes.addressof(self.pointers) + WORD * position))
            for argument, kind in zip(call.arguments, types, strict=True):
                if kind is ctypes.c_void_p:
                    place = ctypes.addressof(self.addresses) + WORD * indices[next(next_place)]
                elif isinstance(argument, driver.TensorMap):
                    place, index = round_up(free, MAP_BYTES), indices[next(next_place)]
                    ctypes.memmove(place, driver.encode(argument).getPtr(), MAP_BYTES)
                    if 0 not in argument.sizes:
                        self.maps.append((index, driver.api().CUtensorMap(_ptr=place)))
                    free = place + MAP_BYTES
                else:
                    kind.from_address(free).value, place, free = argument, free, free + WORD
                self.pointers[position], position = place, position + 1

    def _launch(self, buffers: tuple[int, ...]) -> None:
        stream, graph = torch._C._cuda_getCurrentRawStream(self.index), graphs.graph_of(self, buffers)
        if graph.launch(stream):
            return
        cuda, addresses = driver.api(), [buffers[buffer] + offset for buffer, offset in self.places]
        with self.lock:
            self.pack(self.addresses, 0, *addresses)
            for index, tensor_map in self.maps:
                if (result := cuda.cuTensorMapReplaceAddress(tensor_map, addresses[index]))[0]:
                    driver.checked(result, "point a tensor map at its tensor")
            for function, shape, pointers in self.calls:
                if (result := cuda.cuLaunchKernel(function, *shape, stream, pointers, 0))[0]:
                    driver.checked(result, "launch a planned kernel")
            graph.note(self.calls, stream)

    def __call__(self, buffers: tuple[int, ...]) -> None:
        driver.in_context(self.index, self._launch, buffers)
