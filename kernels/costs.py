"""Whether a GEMM should convert its weights as it loads them, from what the host knows. The result is the same."""

from torch import Tensor

from moe_mx.kernels.operands import Groups, StoredWeights

ADDRESSABLE = "weights and a result in aligned rows"
FEW_ROWS = "few rows for each expert"
TRAITS = (ADDRESSABLE, FEW_ROWS)

MOST_ROWS = 384


def is_transposed(w: Tensor) -> bool:
    """Whether the depth of weights [E, rows, depth] is their outer dimension in memory."""
    return w.stride(2) != 1


def _addressable(w: Tensor, out: Tensor) -> bool:
    """TMA copies rows that are contiguous, and start at multiples of 16 bytes."""
    experts, rows, depth = (w.mT if is_transposed(w) else w).stride()
    pitches = [rows * w.element_size(), out.shape[1] * out.element_size()]
    pitches += [experts * w.element_size()] * (len(w) > 1)
    in_sixteens = not any(each % 16 for each in (w.data_ptr(), out.data_ptr(), *pitches))
    return depth == 1 and in_sixteens and all(pitches) and w.numel() > 0


def traits_of(w: StoredWeights, groups: Groups, out: Tensor) -> tuple[str, ...]:
    holds = {ADDRESSABLE: _addressable(w.values, out), FEW_ROWS: groups.rows <= MOST_ROWS * groups.num_groups}
    return tuple(trait for trait, true in holds.items() if true)
