"""Compiles Triton programs for a card that is not here: every launch compiles its program and runs nothing."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from moe_mx.kernels.triton import dense, gemm, runtime


class Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("hip", self.arch, 64) if "gfx" in self.arch else GPUTarget("cuda", int(self.arch[3:]), 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(arch):
    """Yields the list of compiled programs."""
    compiled = []

    def compile_only(program, count, device, args, options):
        compiled.append(program.warmup(*args, grid=(count,), **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(arch)),
        mock.patch.object(runtime, "_run", compile_only),
        mock.patch.object(runtime, "arch_of", lambda device: arch),
        mock.patch.object(gemm, "arch_of", lambda device: arch),
        mock.patch.object(dense, "arch_of", lambda device: arch),
    ):
        yield compiled
