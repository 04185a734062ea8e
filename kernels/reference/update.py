"""The optimizer's step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_mx.kernels import updates
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import TILE, ceil_div
from moe_mx.kernels.registry import register
from moe_mx.kernels.updates import Rates, Trained

VALUES_AT_ONCE = 1 << 22  # bounds the temporary floats


def _tiles(x: Tensor) -> Tensor:
    """[matrices, rows, cols] as [matrices, row tiles, 128, column tiles, 128]. Fewer rows stay as they are."""
    height = min(x.shape[1], TILE)
    if x.shape[1] % height or x.shape[2] % TILE:
        x = F.pad(x, (0, -x.shape[2] % TILE, 0, -x.shape[1] % height))
    return x.unflatten(2, (-1, TILE)).unflatten(1, (-1, height))


def _each(x: Tensor) -> Tensor:
    """One value for each tile, to go with `_tiles`."""
    return x[:, :, None, :, None]


def _sides(x: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """256 values for each tile, as those of its rows and of its columns, to go with `_tiles`."""
    return x[..., :height].mT[..., None], x[:, :, None, :, TILE:]


def _put(target: Tensor, tiles: Tensor, moved: Tensor) -> None:
    tiles = tiles if target.is_cpu and moved.all() else torch.where(_each(moved), tiles, _tiles(target))
    target.copy_(tiles.flatten(3).flatten(1, 2)[:, : target.shape[1], : target.shape[2]])


def _mix(x: Tensor) -> Tensor:
    for multiplier in updates.MIX:
        x = (x & 0xFFFFFFFF) * multiplier & 0xFFFFFFFF
        x = x ^ x >> 15
    return x


def _noise(out: Trained, height: int) -> Tensor:
    """16 bits for each weight. Any three are independent, though only its row and its column are drawn."""
    key = _mix(_mix(out.seeds.long()) + out.steps)
    rows, columns = _sides((_mix(key[..., None] + torch.arange(2 * TILE, device=key.device)) >> 16).int(), height)
    return rows ^ columns


def _direction(g: Tensor, out: Trained, counts: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Advances the state. Returns the update at a rate of 1, and which tiles take it."""
    squares, height = g.square(), g.shape[2]
    sums = torch.cat([F.pad(squares.sum(4).mT, (0, TILE - height)), squares.sum(2)], 3)
    total = sums[..., :TILE].sum(3)
    moved = total.isfinite() & (total > updates.LEAST_SQUARES)
    out.skipped.add_((~total.isfinite()).sum())
    out.steps.add_(moved)
    out.moments.copy_(torch.where(moved[..., None], beta * out.moments + (1 - beta) * sums, out.moments))
    rows, columns = _sides((out.moments + updates.TINY).rsqrt(), height)
    u = (g * columns).mul_(rows * _each(out.moments[..., :TILE].sum(3).sqrt()))
    rms = (u.square().sum(4).mT.contiguous().sum(3) / counts).sqrt()  # in an order that no other tile changes
    return u.mul_(_each(torch.minimum((1 - beta ** out.steps.double()).sqrt().float(), 1 / rms))), moved


def _to_bfloat16(x: Tensor, noise: Tensor) -> Tensor:
    return ((x.view(torch.int32) + noise) >> 16).short().view(torch.bfloat16)


def _with_momentum(u: Tensor, out: Trained, momentum: float, noise: Tensor, moved: Tensor) -> Tensor:
    if out.velocity is None:
        return u
    u.mul_(1 - momentum).add_(_tiles(out.velocity), alpha=momentum)
    _put(out.velocity, _to_bfloat16(u, noise) if out.velocity.dtype == torch.bfloat16 else u, moved)
    return u.div_(_each((1 - momentum ** out.steps.double()).float()))


def _step_codes(out: Trained, step: Tensor, decay: float, noise: Tensor, moved: Tensor) -> None:
    assert out.remainder is not None and out.scales is not None
    scales = out.scales if out.scales.is_floating_point() else (out.scales.int() << 23).view(torch.float32)
    w = updates.joined(_tiles(out.weights), _tiles(out.remainder)) * _each(scales)
    w -= step.add_(w, alpha=decay)
    mantissas = updates.mantissas(scales)
    largest = (w.abs().amax((2, 4)) / mantissas).view(torch.int32)
    exponents = (((largest - FORMATS["e4m3"].largest_bits + 0x7FFFFF) >> 23) + 127).clamp(min=1)
    scales = (exponents << 23).view(torch.float32) * mantissas
    words = updates.words(w * _each(1 / scales), noise >> 4)
    _put(out.weights, (((words + 128) >> 8) | (w.view(torch.int32) >> 24 & 0x80)).byte(), moved)
    _put(out.remainder, words.to(torch.int8), moved)
    out.scales.copy_(torch.where(moved, scales if out.scales.is_floating_point() else exponents, out.scales))


def _step_floats(out: Trained, step: Tensor, decay: float, noise: Tensor, moved: Tensor) -> None:
    w = _tiles(out.weights).float()
    nearest = w - step.add_(w, alpha=decay)
    if out.weights.dtype == torch.bfloat16:
        return _put(out.weights, _to_bfloat16(nearest, noise), moved)
    lost = w - nearest - step
    other = (nearest.view(torch.int32) + torch.where(lost.signbit() == nearest.signbit(), 1, -1).int()).view(w.dtype)
    _put(out.weights, torch.where((noise + 0.5) / 65536 * (other - nearest).abs() < lost.abs(), other, nearest), moved)


@register("update_tiles", "torch", 0)
def update_tiles(grad: Tensor, shape: tuple[int, int, int], out: Trained, rates: Rates) -> None:
    count, rows, cols = shape
    grid = count, ceil_div(rows, TILE), ceil_div(cols, TILE)
    of_weights = [None if x is None else x.view(shape) for x in (grad, *out[:2], out.velocity)]
    of_tiles = [None if x is None else x.view(*grid, -1).squeeze(3) for x in (out.scales, *out[4:7])]
    heights, widths = ((size - torch.arange(0, size, TILE, device=grad.device)).clamp(max=TILE) for size in shape[1:])
    run, band = max(1, VALUES_AT_ONCE // (rows * cols)), max(1, VALUES_AT_ONCE // (TILE * cols))
    for some in (slice(first, first + run) for first in range(0, count, run)):
        for top in range(0, grid[1], band):
            g, *weights, velocity = (
                None if x is None else x[some, top * TILE : (top + band) * TILE] for x in of_weights
            )
            scales, *state = (None if x is None else x[some, top : top + band] for x in of_tiles)
            part = Trained(*weights, scales, velocity, *state, out.skipped)  # type: ignore[arg-type, call-arg]
            assert g is not None
            u, moved = _direction(_tiles(g).float(), part, heights[top : top + band, None] * widths, rates.beta)
            step, noise = _step_floats if out.remainder is None else _step_codes, _noise(part, u.shape[2])
            u = _with_momentum(u, part, rates.momentum, noise, moved)
            step(part, u.mul_(rates.lr), rates.lr * rates.weight_decay, noise, moved)
