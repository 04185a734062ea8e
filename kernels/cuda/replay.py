"""Replays recorded launches from parameter blocks that are packed once, or as a graph if their addresses repeat."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from moe_mx.kernels.cuda import driver, graphs
from moe_mx.kernels.registry import Launch, Places

WORD, MAP_WORDS = 8, 16  # a scalar has a word to itself; a tensor map takes 16, and must be aligned to 8


class Program:
    """Call it with the addresses of the buffers that `places` name."""

    def __init__(self, launches: Sequence[Launch], places: Places) -> None:
        calls: list[driver.Call] = [launch.call for launch in launches]
        arguments = [each for call in calls for each in call.arguments]
        maps = sum(isinstance(each, driver.TensorMap) for each in arguments)
        room = np.zeros(maps * MAP_WORDS + len(arguments) + MAP_WORDS, np.uint64)
        self.words = room[-room.ctypes.data // WORD % MAP_WORDS :]
        self.pointers = np.zeros(len(arguments), np.uint64)  # what the driver takes: the address of each argument
        self.maps: list[tuple[int, Any]] = []  # each with the word that holds its address
        self.calls: list[graphs.Kernel] = []
        self.index, self.lock = calls[0].device, threading.Lock()
        self.selected = driver.Selected(self.index)
        self.bases = np.array([place[0] if place else -1 for place in places], np.intp)
        self.offsets = np.array([place[1] if place else 0 for place in places], np.uint64)

        base, position, next_map, addressed = self.words.ctypes.data, 0, 0, []
        for call in calls:
            function, types = driver.load(call.entry, call.template, call.device)
            shape = *call.grid, 1, call.entry.threads, 1, 1, call.entry.shared_bytes
            self.calls.append((function, shape, self.pointers.ctypes.data + WORD * position))
            for argument, kind in zip(call.arguments, types, strict=True):
                word = maps * MAP_WORDS + position
                self.pointers[position] = place = base + WORD * word
                if kind in (None, ctypes.c_void_p):
                    addressed.append(word)
                else:
                    kind.from_address(place).value = argument
                if isinstance(argument, driver.TensorMap):
                    self.pointers[position] = place = base + WORD * next_map
                    ctypes.memmove(place, driver.encode(argument).getPtr(), WORD * MAP_WORDS)
                    if 0 not in argument.sizes:
                        self.maps.append((word, driver.api().CUtensorMap(_ptr=place)))
                    next_map += MAP_WORDS
                position += 1
        self.addressed = np.array(addressed, np.intp)
        self.map_words = np.array([word for word, _ in self.maps], np.intp)

    def _point_at(self, buffers: tuple[int, ...]) -> None:
        self.words[self.addressed] = np.array((*buffers, 0), np.uint64)[self.bases] + self.offsets
        for (_, tensor_map), address in zip(self.maps, self.words[self.map_words].tolist(), strict=True):
            if (result := driver.api().cuTensorMapReplaceAddress(tensor_map, address))[0]:
                driver.checked(result, "point a tensor map at its tensor")

    def __call__(self, buffers: tuple[int, ...]) -> None:
        stream, graph = torch._C._cuda_getCurrentRawStream(self.index), graphs.graph_of(self, buffers)
        with self.selected:
            if graph.launch(stream):
                return
            with self.lock:
                self._point_at(buffers)
                launch = driver.api().cuLaunchKernel
                for function, shape, pointers in self.calls:
                    if (result := launch(function, *shape, stream, pointers, 0))[0]:
                        driver.checked(result, "launch a planned kernel")
                graph.note(self.calls, stream)
