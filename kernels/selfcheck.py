"""Compares one kernel with the reference, which runs on the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.operands import Groups, Operand
from moe_mx.kernels.problems import SAMPLES, Arguments
from moe_mx.kernels.reference.groups import to_chunks
from moe_mx.kernels.reference.layout import from_tiles
from moe_mx.kernels.reference.quantize import dequantize
from moe_mx.kernels.registry import DRY_RUN, GLUE, DryRun, Kernel, KernelUnavailable, Request, arch_of
from moe_mx.kernels.updates import Trained, joined
from moe_mx.torch_internals import tree_map_only

# These sum in an order of their own, and FP8 tensor cores keep about 14 bits. The rest must match bit for bit.
PRODUCTS = ("grouped_gemm", "weights_gemm", "activated_gemm", "grouped_wgrad", "unquantized_wgrad", "scaled_mm")
SUMS = (
    *PRODUCTS,
    "group_sums",
    "activate_backward",
    "add_bias",
    "bias_gradients",
    "to_rank",
    "from_rank",
    "rank_wgrad",
)
TOLERANCE = 4e-3
# These compute an exponential before they quantize, so a code may differ by one rounding step.
ACTIVATIONS = ("activate", "activate_backward")


class Mismatch(Exception):
    """A kernel's result is not the reference's."""


def _copy(x: Tensor, device: torch.device) -> Tensor:
    """Keeps x's strides and alignment."""
    storage = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device, copy=True).untyped_storage()
    return x.new_empty(0, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())


def _run(op: str, args: Arguments, device: torch.device, backend: str) -> Any:
    args = tree_map_only(Tensor, lambda x: _copy(x, device), args)
    result = getattr(ops, op)(**args, backend=backend)
    return tree_map_only(Tensor, Tensor.cpu, (args.get("out"), result))


def _require(condition: Tensor | bool, problem: str) -> None:
    if not (condition if isinstance(condition, bool) else condition.all()):
        raise Mismatch(problem)


def _compare_sums(actual: Tensor, expected: Tensor) -> None:
    """Judges every 16 x 16 patch on its own, so that one bad tile or group cannot hide among good ones."""

    def norms(x: Tensor) -> Tensor:
        x = torch.atleast_2d(x.double().nan_to_num(0.0, 0.0, 0.0))
        x = F.pad(x, (0, -x.shape[-1] % 16, 0, -x.shape[-2] % 16))
        return x.unflatten(-1, (-1, 16)).unflatten(-3, (-1, 16)).square().sum((-1, -3)).sqrt()

    _require(actual.isfinite() == expected.isfinite(), "NaN or Inf in the wrong places")
    if expected.numel():
        error, size = norms(actual.double() - expected.double()), norms(expected)
        allowed = (TOLERANCE + torch.finfo(expected.dtype).eps) * size + 1e-4 * size.mean() * (size > 0)
        _require(error <= allowed, f"relative error {(error / size).nan_to_num(0.0).max():.1e}")


def _compare_operands(op: str, actual: Operand, expected: Operand, groups: Groups | None) -> None:
    def parts(x: Operand) -> tuple[Tensor, Tensor]:
        if groups is None or x.codes.ndim == 3:
            return x.codes, from_tiles(x.scales)
        in_use = int(groups.chunk_starts[-1])
        return to_chunks(x.codes, groups)[:in_use], from_tiles(x.scales[:in_use, None])

    _require(actual.region is expected.region, "the wrong region")
    _require(all(a.shape == b.shape for a, b in zip(actual[:2], expected[:2], strict=True)), "the wrong shape")
    (codes, scales), (right_codes, right_scales) = parts(actual), parts(expected)
    if op not in ACTIVATIONS:
        _require(scales == right_scales, "different scales")
        _require(codes == right_codes, "different codes")
        return
    _require((scales.int() - right_scales).abs() <= 1, "different scales")
    scales, right_scales = scales[:, : codes.shape[1]], right_scales[:, : codes.shape[1]]
    values, right = dequantize(codes, scales), dequantize(right_codes, right_scales)
    least = dequantize(torch.ones_like(codes), torch.maximum(scales, right_scales))
    _require(values.isnan() == right.isnan(), "NaN in the wrong places")
    _require(~((values - right).abs() > torch.maximum(right.abs() / 8, least)), "codes more than one step apart")
    _require(((values - right).abs() > 0).sum() <= 1 + right.count_nonzero() / 50, "over 2% of the codes differ")


def _compare_updates(actual: Trained, expected: Trained) -> None:
    """Sums differ in their last bits, so a few weights may be rounded the other way."""
    _require(torch.isclose(actual.moments, expected.moments, 1e-4, 0), "different moments")
    for name in ("scales", "steps", "seeds", "skipped"):
        _require(getattr(expected, name) is None or getattr(actual, name) == getattr(expected, name), f"other {name}")
    ours, right = (x.weights.float() if x.remainder is None else joined(*x[:2]) for x in (actual, expected))  # type: ignore[arg-type]
    step = {torch.float32: 2.0**-22, torch.bfloat16: 2.0**-7, torch.uint8: 2.0**-11}[expected.weights.dtype]
    beyond_sums = (ours - right).abs() - 1e-5 * right.abs().mean()
    _require(beyond_sums <= step * right.abs(), "weights more than one step apart")
    _require((beyond_sums > 0).sum() <= 1 + right.numel() / 100, "over 1% of the weights differ")


def _compare(op: str, actual: Any, expected: Any, groups: Groups | None) -> None:
    _require(type(actual) is type(expected), f"a {type(actual).__name__} for a {type(expected).__name__}")
    if isinstance(expected, Operand):
        _compare_operands(op, actual, expected, groups)
    elif isinstance(expected, Trained):
        _compare_updates(actual, expected)
    elif isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            _compare(op, ours, theirs, groups)
    elif not isinstance(expected, Tensor):
        _require(actual == expected, f"{actual} for {expected}")
    else:
        _require(actual.shape == expected.shape and actual.dtype == expected.dtype, "the wrong shape or dtype")
        if op in SUMS:
            _compare_sums(actual, expected)
        else:
            _require((actual == expected) | (actual.isnan() & expected.isnan()), "different values")


def request_for(op: str, args: Arguments, arch: str) -> Request:
    """The request that these arguments make on an arch."""
    try:
        getattr(ops, op)(**args, backend=DRY_RUN)
    except DryRun as stop:
        return stop.args[0]._replace(arch=arch, backend="auto")
    raise AssertionError(f"{op} made no request")


def compare(kernel: Kernel, args: Arguments, device: torch.device) -> None:
    """Raises `Mismatch` unless the kernel, run on `device`, agrees with the reference."""
    right_out, right = _run(kernel.op, args, torch.device("cpu"), "torch")
    out, result = _run(kernel.op, args, device, kernel.backend if GLUE in kernel.tags else kernel.name)
    groups = args.get("groups")
    _compare(kernel.op, *((result, right) if out is None else (out, right_out)), groups)
    if kernel.op == "activated_gemm":  # of its own sums, whose last bits may differ from the reference's
        region, rounding = args["a"].region, args["rounding"]
        right = ops.activate(out, args["activation"], args["weights"], args["groups"], region, rounding, "torch")
        _compare("activate", result, right, groups)


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Sets aside the modes of the caller, who may be in the middle of a training step."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
        with torch.no_grad(), torch.device("cpu"), torch.autocast(device.type, enabled=False):
            yield


def fault_of(kernel: Kernel, device: torch.device) -> str | None:
    """What goes wrong on the samples that the kernel is meant for, or None if nothing does."""
    arch = arch_of(device)
    failed = f"{kernel.name} failed its check against the reference on {arch}"
    with _plain_torch(device):
        problems = (make() for make in (*SAMPLES[kernel.op], *kernel.samples))
        samples = [(args, request_for(kernel.op, args, arch)) for args in problems]
        samples = [(args, request) for args, request in samples if not kernel.misfit(request)]
        for args, request in samples:
            try:
                compare(kernel, args, device)
            except KernelUnavailable as error:
                return kernel.obstacle(request) or str(error)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return f"{failed}: {error}"
    return None if samples else f"{failed}: no sample has its formats and traits"
