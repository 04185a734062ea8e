"""Codes that train: two bytes a weight, of which GEMMs read the first. `kernels/updates.py` describes the two."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version

from moe_mx.formats.codes import Codes, batches
from moe_mx.formats.gathered import GatheredCodes, assembled, local
from moe_mx.kernels import updates
from moe_mx.kernels.operands import TILE, ceil_div
from moe_mx.torch_internals import (
    make_wrapper_subclass,
    no_torch_function,
    return_and_correct_aliasing,
    tree_leaves,
    tree_map_only,
    writes_to,
)

aten = torch.ops.aten

REMAINDER = "_remainder_v1"  # ends the remainder's name in a state_dict, and gives the version of the stored form
FILLS = aten.normal_, aten.uniform_, aten.zero_, aten.fill_
OF_THE_SHAPE = aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_full, aten.new_ones


class TrainableCodes(GatheredCodes):
    """To torch, floats [E, out, in]. Reading gives their values, and `copy_` and initializers round to them.

    It has views only of whole tiles. Any other write raises, as it would lose a small change to rounding.
    """

    remainder: Tensor  # type: ignore[assignment]

    def __new__(cls, codes: Tensor, remainder: Tensor, scales: Tensor, dtype: torch.dtype) -> Self:
        made = super().__new__(cls, codes, scales, dtype)
        made.remainder = remainder
        return made

    @classmethod
    def of(cls, w: Tensor) -> Self:
        """The codes are those that a forward pass makes of these floats."""
        codes = Codes.of(w, "e4m3")
        remainder = torch.empty_like(codes.codes, dtype=torch.int8)
        for experts in () if w.is_meta else batches(w.shape):
            part = codes.part(experts)
            scaled = w[experts].detach() / part.spread(part.float_scales())
            # Rounding by a hash of the value keeps, on average, the step of an optimizer that copies in float32.
            words = updates.words(scaled, scaled.view(torch.int32) * updates.MIX[0] >> 20 & 0xFFF)
            # A tie that was rounded down to an even code would need 128. It keeps 4 more bits than bfloat16 has.
            remainder[experts] = (words - ((part.codes & 0x7F).int() << 8)).clamp(-128, 127)
        return cls(codes.codes, remainder, codes.scales, w.dtype)

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.remainder, self.scales

    def floats(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, with their remainders, as a plain tensor."""
        codes, remainder, scales = (part if self.ndim == 3 else part[None] for part in self.parts)
        result = codes.new_empty(codes.shape, dtype=dtype)
        for experts in batches(codes.shape):
            part = Codes(codes, scales, "e4m3").part(experts)
            result[experts] = updates.joined(part.codes, remainder[experts]) * part.spread(part.float_scales())
        return result.view(self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TrainableCodes(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # torch would change only the wrapper
            if not isinstance(value, TrainableCodes):
                _refuse("assigning floats to .data")
            self.codes, self.remainder, self.scales = value.parts
        super().__setattr__(name, value)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "remainder", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: object) -> "TrainableCodes":
        return TrainableCodes(inner["codes"], inner["remainder"], inner["scales"], dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, kwargs = args[0], kwargs or {}
        if op.is_view and torch.is_inference_mode_enabled() and not x.is_inference():
            with torch.inference_mode(False), torch.no_grad():  # a view is an inference tensor only if its base is
                return cls.__torch_dispatch__(op, types, args, kwargs)
        result = _own(op, x, args[1:], kwargs) if isinstance(x, TrainableCodes) else None
        if result is None:
            return _any_other(op, args, kwargs)
        return result if isinstance(result, _Flat) else return_and_correct_aliasing(op, args, kwargs, result)

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], tuple[torch.Size, Tensor]]:
        """FSDP2 gathers the codes alone. The scales travel apart, as it joins only tensors of the shard's shape."""
        dim = next((dim for dim in (1, 2) if shape[dim] != self.shape[dim]), 0)
        lacking = 0 if dim else ceil_div(shape[0], mesh.size()) - len(self)
        codes, mine = (F.pad(x, (0, 0, 0, 0, 0, lacking)) if lacking else x for x in (self.codes, self.scales))
        scales = mine.new_empty((mesh.size(), *mine.shape))
        torch.distributed.all_gather_into_tensor(scales.view(-1), mine.view(-1), mesh.get_group())
        return (codes,), (shape, scales.movedim(0, dim).flatten(dim, dim + 1)[: shape[0]])

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], known: tuple[torch.Size, Tensor], dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        return assembled(gathered[0], *known, dtype, out)


def _refuse(what: object) -> NoReturn:
    raise RuntimeError(
        f"{what} cannot work on trainable codes, which are one scale and 128 x 128 codes at a time. Train them with "
        "moe_mx.TileAdafactor, read them with .floats(), write them with .copy_(), and shard them by whole experts "
        "or by multiples of 128 rows or columns"
    )


def _slice(x: TrainableCodes, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    size, unit = x.shape[dim], TILE if dim % x.ndim >= x.ndim - 2 else 1
    start, end, _ = slice(start, end).indices(size)
    if step != 1 or start % unit or (end % unit and end != size):
        _refuse(f"taking {start}:{end}:{step} of dimension {dim}")
    codes, remainder = (aten.slice(part, dim, start, end) for part in x.parts[:2])
    return TrainableCodes(codes, remainder, aten.slice(x.scales, dim, start // unit, ceil_div(end, unit)), x.dtype)


def _copy(x: TrainableCodes, source: Tensor) -> Tensor:
    if not isinstance(source, TrainableCodes):
        floats = source.to(x.device, source.dtype if source.dtype.itemsize == 2 else torch.float32).expand(x.shape)
        source = TrainableCodes.of(floats) if x.ndim == 3 else TrainableCodes.of(floats[None])[0]
    assert isinstance(source, TrainableCodes)
    if source.scales.is_floating_point() and not x.scales.is_floating_point():
        raise ValueError("codes under float32 scales cannot be copied to ones under powers of two: load both alike")
    scales = Codes(source.codes, source.scales, "e4m3").float_scales() if x.scales.is_floating_point() else None
    for own, given in zip(x.parts, (*source.parts[:2], source.scales if scales is None else scales), strict=True):
        own.copy_(given)
    increment_version(x.codes)
    return x


def _own(op: Any, x: TrainableCodes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operations that keep the codes as they are, or replace them. None for any other."""
    name, dtype = op.overloadpacket, kwargs.get("dtype") or x.dtype
    if name in (aten.detach, aten.alias) or (op in (aten.view.default, aten.as_strided.default) and _same(x, *args)):
        return TrainableCodes(*x.parts, dtype)
    if op is aten.view.default and list(args[0]) in ([-1], [x.numel()]):
        return _Flat([x])
    if name in (aten.clone, aten._to_copy, aten.empty_like) and dtype.is_floating_point:
        options = {key: value for key, value in kwargs.items() if key != "dtype"}
        return TrainableCodes(*(op(part, **options) for part in x.parts), dtype)  # type: ignore[call-arg]
    if name is aten.new_zeros and len(args[0]) == 3 and dtype == x.dtype:  # FSDP2's room for a shard
        codes, scales, _ = Codes.empty(args[0], "e4m3", kwargs.get("device") or x.device, x.scales.dtype)
        return TrainableCodes(codes.zero_(), torch.zeros_like(codes, dtype=torch.int8), scales.zero_(), dtype)
    if op is aten.select.int and x.ndim == 3 and args[0] in (0, -3):
        return TrainableCodes(*(op(part, *args) for part in x.parts), dtype)  # type: ignore[call-arg]
    if op is aten.slice.Tensor:
        return _slice(x, *args)
    if op is aten.split.Tensor:
        size, dim = (*args, 0)[:2]
        return [_slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]
    if op is aten.copy_.default:
        return _copy(x, args[0])
    if name in FILLS:
        return x if x.is_meta else _copy(x, op(x.codes.new_empty(x.shape, dtype=x.dtype), *args, **kwargs))
    return None


def _same(x: Tensor, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int | None = None) -> bool:
    return tuple(shape) == x.shape and (strides is None or tuple(strides) == x.stride()) and not offset


def _any_other(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
        return result
    if op.name() == "c10d::broadcast_":
        for part in tree_leaves(tree_map_only(TrainableCodes, lambda x: x.parts, _pieces(args[0]))):
            work = op([part], *args[1:], **kwargs)[1]
            work.wait()
        return args[0], work
    ours = TrainableCodes, _Flat
    # Collectives write to their arguments without declaring it.
    if op.is_view or op.namespace == "c10d" or any(isinstance(x, ours) for x in writes_to(op, args, kwargs)):
        _refuse(op)
    if op.overloadpacket in OF_THE_SHAPE and isinstance(args[0], TrainableCodes):
        return op(args[0].codes, *args[1:], **kwargs | {"dtype": kwargs.get("dtype") or args[0].dtype})
    args, kwargs = tree_map_only(ours, lambda x: x.floats(x.dtype), (args, kwargs))
    return op(*args, **kwargs)


def _pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [piece for x in tensors for piece in (x.pieces if isinstance(x, _Flat) else [x])]


class _Flat(Tensor):
    """Tensors laid end to end, of which some are codes.

    DDP joins parameters in this way to broadcast them. As floats, the copies would be rounded and the original not.
    """

    pieces: list[Tensor]
    __torch_function__ = no_torch_function

    def __new__(cls, pieces: list[Tensor]) -> Self:
        size = sum(piece.numel() for piece in pieces)
        made = make_wrapper_subclass(cls, (size,), dtype=pieces[0].dtype, device=pieces[0].device)
        made.pieces = pieces
        return made

    def floats(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.cat([(x.floats(dtype) if isinstance(x, TrainableCodes) else x).flatten() for x in self.pieces])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x = args[0]
        if op is aten.cat.default and len({each.dtype for each in x}) == 1:
            return _Flat([piece.clone() for piece in _pieces(x)])
        if op in (aten.detach.default, aten.alias.default):
            return _Flat(x.pieces)
        if op is aten.view.default and [piece.shape for piece in x.pieces] == [tuple(args[1])]:
            return x.pieces[0].detach()
        start = 0
        for piece in x.pieces if op is aten.slice.Tensor else ():
            if tuple(args[2:]) == (start, start + piece.numel()):
                return piece.view(-1)
            start += piece.numel()
        return _any_other(op, args, kwargs or {})


def spread_like(x: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """If x is a DTensor, the one of this shape that is sharded likewise, and of which `part` is here."""
    if not hasattr(x, "device_mesh"):
        return part
    strides = torch.empty(shape, device="meta").stride()
    return type(x).from_local(part, x.device_mesh, x.placements, shape=torch.Size(shape), stride=strides)


def stored_form(name: str, x: Tensor) -> dict[str, Tensor]:
    """Trainable codes as three plain tensors that share their memory, and any other tensor as it is."""
    if not isinstance(own := local(x), TrainableCodes):
        return {name: x}
    scales = own.scales.view(torch.int32) if own.scales.is_floating_point() else own.scales
    grid = x.shape[0], ceil_div(x.shape[1], TILE), ceil_div(x.shape[2], TILE)
    return {
        name: spread_like(x, own.codes, x.shape),
        f"{name}_scales": spread_like(x, scales, grid),
        name + REMAINDER: spread_like(x, own.remainder, x.shape),
    }
