"""Picks a GEMM's tile width and the order of its tiles, from what the host knows. Neither changes the result."""

import functools
from typing import NamedTuple

import torch

from moe_mx.kernels.cuda.runtime import driver
from moe_mx.kernels.operands import TILE, Groups, ceil_div
from moe_mx.torch_internals import sm_carveout

# Costs, in the time of one step of depth on a 128 x 128 half of a wide tile.
NARROW_STEP = 1.2  # a narrow tile loads more for each product
HALF_STORE = 1.0
TILE_START = 0.5

BAND_COLUMNS = 2048
FEW_STEPS = 2  # so shallow a B fits in L2, and whole rows are faster to write
LEAD_STEPS, LEAD_SHARE = 8, 1 / 6  # a panel stays ahead of its tiles by these steps, and this share of its depth
SLOT_WAVES = 1.5  # a slot is reused this many waves of tiles after its last was handed out; at 1, panels wait
SMALL_SLOTS = 24 << 20  # bytes in all; what every multiprocessor reads lies in both halves of L2
KEPT_BYTES = 9600 << 10  # what an H100 sets aside for `evict_last` by default; more lines evict one another
KEPT_TURNS = 4  # the least experts to a slot that are thought to repay the launch that frees it

SLAB, MOST_SLABS = 64, 5  # as in csrc/gemm/converting_schedule.cuh and converting_rings.cuh


class Tiling(NamedTuple):
    halves: int  # of 128 columns, in a tile
    band: int  # tile columns that are swept together
    blocks: int


def usable_multiprocessors(device: torch.device) -> int:
    """All but those that torch's SM carve-out keeps from GEMMs, and at least the two of a cluster."""
    return max(2, driver.multiprocessors(device) - sm_carveout())


def likely_chunks(groups: Groups) -> int:
    """On average, a group's last chunk is half full."""
    return max(1, min(groups.num_chunks, groups.rows, groups.rows // TILE + ceil_div(groups.num_groups, 2)))


def band_of(columns: int, halves: int) -> int:
    across = ceil_div(columns, halves * TILE)
    return ceil_div(across, ceil_div(across * halves * TILE, BAND_COLUMNS))


def lead_of(steps: int, blocks: int, band: int) -> int:
    """How many tiles before its first use a panel is converted. Too few stall the loads, and too many miss L2.

    It is whole rows of a band, so that panels delay all the tiles that share their tokens, or none of them.
    """
    return band * round(blocks // 2 * (LEAD_STEPS / steps + LEAD_SHARE) / band)


def slots_of(groups: Groups, columns: int, blocks: int, band: int, lead: int) -> tuple[int, int]:
    """`count` and `gap` of csrc/gemm/panel_slots.cuh. A gap within the lead would make a panel wait for ever."""
    narrowest = ceil_div(columns, 2 * TILE) % band or band
    gap = max(2 * (ceil_div(lead, narrowest) + 1), ceil_div(2 * lead + round(SLOT_WAVES * blocks), narrowest))
    return 1 + ceil_div(gap * groups.num_groups, likely_chunks(groups)), gap


def kept_slots(slots: int, groups: int, slot_bytes: int) -> int:
    """How many of the shared slots L2 is asked to keep."""
    is_worthwhile = slots * slot_bytes <= SMALL_SLOTS and slots * KEPT_TURNS <= groups
    return min(slots, KEPT_BYTES // slot_bytes) if is_worthwhile else 0


@functools.lru_cache(maxsize=4096)
def choose(batches: int, row_tiles: int, columns: int, steps: int, multiprocessors: int) -> Tiling:
    """For `batches` results of `row_tiles` by `columns`, each tile taking about `steps` steps of depth."""
    clusters = multiprocessors // 2

    def pairs(halves: int) -> int:
        return batches * ceil_div(row_tiles, 2) * ceil_div(columns, halves * TILE)

    def cost(halves: int) -> float:
        step = NARROW_STEP if halves == 1 else 2
        return ceil_div(pairs(halves), clusters) * (steps * step + halves * HALF_STORE + TILE_START)

    halves = min((2, 1), key=cost)
    band = band_of(columns, halves) if steps > FEW_STEPS else ceil_div(columns, halves * TILE)
    return Tiling(halves, band, 2 * min(clusters, pairs(halves)))


class Passes(NamedTuple):
    slabs: int  # the most in one pass
    blocks: int


@functools.lru_cache(maxsize=4096)
def choose_passes(groups: int, rows: int, columns: int, multiprocessors: int) -> Passes:
    """For the converting GEMM. Passes are as long as can be, unless shorter ones give idle clusters work."""
    clusters, across, busy = multiprocessors // 2, ceil_div(columns, 2 * TILE), min(groups, rows)
    passes = max(1, clusters // (busy * across))
    slabs = min(MOST_SLABS, ceil_div(rows, busy * passes * SLAB)) if passes > 1 else MOST_SLABS
    return Passes(slabs, 2 * min(clusters, (busy + rows // (slabs * SLAB)) * across))
