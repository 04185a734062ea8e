"""The all-to-alls of a layer. Each starts when it is asked for and is waited for when its result is needed.

Experts see the tokens of every rank, but their gradients must be means over the ranks. So the output's gradient is
divided by the number of ranks before it travels, and the gradients that come back are multiplied by it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.config import Settings, resolve
from moe_mx.functional.mlp.exchange import Batch
from moe_mx.functional.routing import combine_op
from moe_mx.kernels import ops
from moe_mx.kernels.operands import BLOCK, Tokens, ceil_div, round_up
from moe_mx.kernels.plans import top_of_class
from moe_mx.library import define
from moe_mx.parallel.exchange.schedule import Chunk, Schedule
from moe_mx.torch_internals import start_all_to_all, wait_for

ALIGNMENT = 16  # of a message's rows, in bytes. NCCL copies by the byte from any other address.


class Encoding(NamedTuple):
    """How tokens and output gradients travel."""

    dtype: torch.dtype  # that the experts compute in
    config: str | None  # whose quantizer makes their codes; None to send them in `dtype`


class Parcel(NamedTuple):
    """One chunk's copies, on their way to the rank of their experts."""

    messages: list[Tensor]  # the values, and then the narrow parts, which share a message to save its latency
    like: list[Tensor]  # the narrow parts, without rows
    width: int
    quantized: bool


def encode(x: Tensor, quantized: Settings | None, dtype: torch.dtype) -> Tokens:
    """x [tokens, H] as it travels: with the codes and scales that the GEMM would give it, or else in `dtype`."""
    if quantized is None:
        return Tokens(x.to(dtype))
    codes, scales = ops.quantize(x[None], quantized.row, quantized.rounding, quantized.backend)
    return Tokens(codes[0], scales[0])


def _aligned_width(width: int, dtype: torch.dtype) -> int:
    return round_up(width, ALIGNMENT // dtype.itemsize)


def _aligned(rows: Tensor) -> Tensor:
    padding = _aligned_width(rows.shape[1], rows.dtype) - rows.shape[1]
    return (F.pad(rows, (0, padding)) if padding else rows).contiguous()


def _bytes(rows: Tensor) -> Tensor:
    # A dimension of size 0 or 1 may have any stride, which `view` would refuse.
    return rows.as_strided(rows.shape, (rows.shape[1], 1)).view(torch.uint8)


def _pack(x: Tensor, tokens: Tensor, extras: Sequence[Tensor], dtype: torch.dtype, config: str | None) -> list[Tensor]:
    values, scales, _ = encode(x, None if config is None else resolve(config, x.device), dtype)
    narrow = [*extras] if scales is None else [*extras, scales.index_select(0, tokens)]
    messages = [_aligned(values.index_select(0, tokens))]
    if narrow:
        messages.append(_aligned(torch.cat([_bytes(part.contiguous()) for part in narrow], 1)))
    return messages


def _pack_fake(
    x: Tensor, tokens: Tensor, extras: Sequence[Tensor], dtype: torch.dtype, config: str | None
) -> list[Tensor]:
    narrow = sum(part.shape[1] * part.dtype.itemsize for part in extras)
    if config is not None:
        dtype, narrow = torch.uint8, narrow + ceil_div(x.shape[1], BLOCK)
    forms = [(x.shape[1], dtype), (narrow, torch.uint8)][: 2 if extras or config else 1]
    return [x.new_empty((tokens.shape[0], _aligned_width(*form)), dtype=form[1]) for form in forms]


def _unpack_fake(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [part.new_empty((packed.shape[0], part.shape[1])) for part in like]


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts, start = _unpack_fake(packed, like), 0
    for raw in map(_bytes, parts):
        raw.copy_(packed[:, start : (start := start + raw.shape[1])])
    return parts


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # Exact, and the same on every back end.
    return ops.dequantize(codes[None], scales[None], codes.shape[1], "e4m3", dtype, "auto")[0]


pack_op = define("_wire_pack", _pack, _pack_fake)
unpack_op = define("_wire_unpack", _unpack, _unpack_fake)
decode_op = define("_wire_decode", _decode, lambda codes, scales, dtype: codes.new_empty(codes.shape, dtype=dtype))


def dispatch(x: Tensor, extras: list[Tensor], schedule: Schedule, encoding: Encoding) -> list[Parcel]:
    """Starts to send each copy its token's row of x and its own row of each extra. Later chunks arrive later."""
    messages = pack_op(x.detach(), schedule.tokens, extras, encoding.dtype, encoding.config)
    like, quantized = [part.new_empty((0, part.shape[1])) for part in extras], encoding.config is not None
    if quantized:
        like.append(x.new_empty((0, ceil_div(x.shape[1], BLOCK)), dtype=torch.uint8))
    group = schedule.placement.group_name
    started = [
        [start_all_to_all(rows[c.start : c.end], c.received, c.sent, group) for rows in messages]
        for c in schedule.chunks
    ]
    return [Parcel(arriving, like, x.shape[1], quantized) for arriving in started]


def receive(parcel: Parcel) -> tuple[Tokens, list[Tensor]]:
    """Waits for the copies, and returns them with their extras."""
    values, *narrow = [wait_for(message) for message in parcel.messages]
    parts = list(unpack_op(narrow[0], parcel.like)) if narrow else []
    return Tokens(values[:, : parcel.width], parts.pop() if parcel.quantized else None), parts


def as_floats(x: Tokens, dtype: torch.dtype) -> Tensor:
    return x.values if x.scales is None else decode_op(x.values, x.scales, dtype)


def send_back(rows: Tensor, chunk: Chunk, schedule: Schedule) -> Tensor:
    """Starts to return a result for each of the chunk's received copies."""
    returning = start_all_to_all(_aligned(rows), chunk.sent, chunk.received, schedule.placement.group_name)
    # Anomaly detection reads every gradient, and would find one that has not arrived.
    return wait_for(returning) if not torch.compiler.is_compiling() and torch.is_anomaly_enabled() else returning


def collect(returning: Tensor, width: int, schedule: Schedule) -> Tensor:
    """Waits for the copies' results, and sums each token's in float32."""
    results = wait_for(returning)[:, :width]
    # `combine` may read row 0 for an unused slot.
    return combine_op(results if results.shape[0] else F.pad(results, (0, 0, 0, 1)), schedule.rows, schedule.backend)


class Link(torch.autograd.Function):
    """Stands for the copies of x in the autograd graph, and holds no values. Its gradient is one from `Wire.join`.

    As a node of its own, it lets the engine run whatever was computed after it while that gradient travels.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, schedule: Schedule, dtype: torch.dtype) -> Tensor:
        ctx.schedule, ctx.width, ctx.dtype = schedule, x.shape[1], x.dtype
        return x.new_empty((), dtype=dtype).expand(schedule.tokens.shape[0], _aligned_width(x.shape[1], dtype))

    @staticmethod
    def backward(ctx: Any, returning: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ranks = collect(returning, ctx.width, ctx.schedule).to(ctx.dtype), ctx.schedule.placement.ranks
        return gradient.mul_(ranks) if ranks > 1 else gradient, None, None


class Wire(NamedTuple):
    """The `Exchange` between ranks. A parcel's extras are local expert ids and routing weights."""

    schedule: Schedule
    encoding: Encoding
    width: int

    def send(self, x: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, list[Parcel]]:
        """Returns the `Link` of x, that of the float32 routing weights, and what is travelling."""
        schedule, encoding, _ = self
        parcels = dispatch(x, [ids, weights.detach().index_select(0, schedule.tokens)], schedule, encoding)
        return Link.apply(x, schedule, encoding.dtype), Link.apply(weights, schedule, torch.float32), parcels

    def receive(self, number: int, parcel: Parcel, *links: Tensor | None) -> Batch:
        x, (ids, weights) = receive(parcel)
        # With many ranks, most slots name another rank's expert. The count is rounded up so that launch plans repeat.
        rows = self.schedule.chunks[number].slots
        rows = rows if torch.compiler.is_compiling() else top_of_class(rows)
        return Batch(x, weights, ids.int(), None, min(rows, ids.numel()))

    def send_back(self, number: int, rows: Tensor) -> Tensor:
        return send_back(rows, self.schedule.chunks[number], self.schedule)

    def combine(self, results: list[Tensor]) -> Tensor:
        return collect(self.join(results), self.width, self.schedule)

    def dispatch_gradient(self, dy: Tensor) -> list[Parcel]:
        ranks = self.schedule.placement.ranks
        return dispatch(dy / ranks if ranks > 1 else dy, [], self.schedule, self.encoding)

    def receive_gradient(self, parcel: Parcel) -> Tokens:
        return receive(parcel)[0]

    def join(self, returning: list[Tensor]) -> Tensor:
        """One tensor, which may still be on its way."""
        return returning[0] if len(returning) == 1 else torch.cat([wait_for(rows) for rows in returning])
