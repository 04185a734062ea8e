"""CUDA graphs of launch plans. In a steady training loop, torch's allocator hands a layer the same addresses in every
step, and one launch of a graph costs the host a fifth of what the plan's own launches do."""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from moe_mx.kernels.cuda import driver

Kernel = tuple[Any, tuple[int, ...], int]  # its function; its grid, block and shared bytes; its parameters

MOST_GRAPHS = 512
SIGHTINGS = 8  # before a graph is built, which costs about as much as that many of its launches save

# Destroying a graph would spoil a capture that is under way, so that waits for the next build.
_dropped: list[Any] = []


def _is_capturing(stream: int) -> bool:
    return bool(driver.checked(driver.api().cuStreamIsCapturing(stream), "ask whether a stream is being captured"))


def _instantiate(kernels: Sequence[Kernel]) -> Any:
    """Node by node, as a capture would make a synchronization on another thread fail. None if memory is short."""
    cuda = driver.api()
    last: list[Any] = []
    graph = driver.checked(cuda.cuGraphCreate(0), "create a graph")
    try:
        for function, shape, parameters in kernels:
            node = cuda.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.kernelParams, node.sharedMemBytes = function, parameters, shape[6]
            node.gridDimX, node.gridDimY, node.gridDimZ, node.blockDimX, node.blockDimY, node.blockDimZ = shape[:6]
            last = [driver.checked(cuda.cuGraphAddKernelNode(graph, last, len(last), node), "add to a graph")]
        result = cuda.cuGraphInstantiate(graph, 0)
        return None if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else driver.checked(result, "build a graph")
    finally:
        cuda.cuGraphDestroy(graph)


class Graph:
    """One plan's launches at one set of addresses. Its methods need the GPU's context to be current."""

    sightings = 0
    built: Any = None

    def launch(self, stream: int) -> bool:
        """Returns whether it could. A stream that is being captured takes only kernels."""
        if self.built is None or _is_capturing(stream):
            return False
        driver.checked(driver.api().cuGraphLaunch(self.built, stream), "launch a plan's graph")
        return True

    def note(self, kernels: Sequence[Kernel], stream: int) -> None:
        """Call it when these kernels have been launched one by one."""
        self.sightings += 1
        if self.sightings != SIGHTINGS or _is_capturing(stream):
            return
        cuda = driver.api()
        # So that a capture on another thread does not forbid these calls.
        _, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            with contextlib.suppress(IndexError):  # which ends the loop, also if another thread takes the last
                while True:
                    cuda.cuGraphExecDestroy(_dropped.pop())
            self.built = _instantiate(kernels)
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
        if self.built is not None:
            weakref.finalize(self, _dropped.append, self.built)


@functools.lru_cache(maxsize=MOST_GRAPHS)
def graph_of(plan: Hashable, addresses: tuple[int, ...]) -> Graph:
    return Graph()
