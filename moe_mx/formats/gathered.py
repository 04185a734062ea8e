"""Weights that FSDP2 has gathered as codes."""

from typing import Any, Self

import torch
from torch import Tensor

from moe_mx.formats.weight import Weight
from moe_mx.torch_internals import make_wrapper_subclass, no_torch_function, return_and_correct_aliasing

aten = torch.ops.aten


class GatheredCodes(Tensor):
    """To autograd and FSDP2, floats that take a gradient. It holds only e4m3 codes, and a scale for each tile.

    Its last two dimensions are the matrices. It allows only the views that lie between FSDP2 and a `Weight`.
    """

    codes: Tensor
    scales: Tensor
    __torch_function__ = no_torch_function

    def __new__(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Self:
        made = make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=dtype, device=codes.device)
        made.codes, made.scales = codes, scales
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredCodes(shape={list(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: object) -> "GatheredCodes":
        return GatheredCodes(inner["codes"], inner["scales"], dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, kwargs = args[0], kwargs or {}
        if op in (aten.empty_like.default, aten.zeros_like.default):  # room for a gradient
            return op(x.codes, **kwargs | {"dtype": kwargs.get("dtype") or x.dtype})
        if op in (aten.detach.default, aten.alias.default, aten.transpose.int):
            parts = op(x.codes, *args[1:]), op(x.scales, *args[1:])
        elif op in (aten.view.default, aten.as_strided.default) and tuple(args[1][-2:]) == x.shape[-2:]:
            parts = op(x.codes, *args[1:]), x.scales.view(*args[1][:-2], *x.scales.shape[-2:])
        elif op is aten.view.default and x.ndim == 4 and len(args[1]) == 3:  # gate and up, in whole tiles
            parts = x.codes.flatten(1, 2), x.scales.flatten(1, 2)
        else:
            raise RuntimeError(
                f"{op} cannot read expert weights that FSDP2 has gathered in MXFP8: only the experts' forward can. "
                "Call reshard() on the module to get at its master weights"
            )
        return return_and_correct_aliasing(op, args, kwargs, cls(*parts, x.dtype))


def assembled(
    codes: Tensor, shape: torch.Size, scales: Tensor, dtype: torch.dtype, out: Any
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """For `fsdp_post_all_gather`. FSDP2 puts the codes in the same tensor each time, and then passes back `out`."""
    if scales.is_cuda:  # they were made on the stream of FSDP2's gathers
        scales.record_stream(torch.cuda.current_stream(scales.device))
    if out is None:
        own = scales.clone(memory_format=torch.contiguous_format)
        return GatheredCodes(codes.view(-1)[: shape.numel()].view(shape), own, dtype), ()
    # Backward gathers the same values again, which must not look like a change to what forward saved.
    local(out).scales.data.copy_(scales)
    return None


def local(x: Any) -> Any:
    """This rank's part of a DTensor, or the tensor itself."""
    if not hasattr(x, "device_mesh"):
        return x
    with torch.no_grad():
        return x.to_local()


class _StandIn(torch.autograd.Function):
    """A plain tensor that tells an operator the shape, dtype and layout of the gradient. It holds no weights."""

    @staticmethod
    def forward(ctx: Any, w: GatheredCodes) -> Tensor:
        strides = (0, 0, 1) if w.stride(1) < w.stride(2) else (0, 1, 0)
        return torch.empty_strided(w.shape, strides, dtype=w.dtype, device=w.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_codes(w: Weight) -> Weight:
    """If the master has been gathered as codes, the `Weight` that multiplies those."""
    if not isinstance(w.master, GatheredCodes):
        return w
    return Weight(_StandIn.apply(w.master), w.bias, w.main_grad, w.master.codes, w.master.scales, low_rank=w.low_rank)
