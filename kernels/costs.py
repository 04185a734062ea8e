"""Whether a GEMM should convert its weights as it loads them, from what the host knows. The result is the same."""

from torch import Tensor

from moe_mx.kernels.operands import Groups, StoredWeights

ADDRESSABLE = "weights and a result in aligned rows"
FEW_ROWS = "few rows for each expert"
TRAITS = (ADDRESSABLE, FEW_ROWS)

MOST_ROWS = 256


def _addressable(w: Tensor) -> bool:
    pitches = sorted(stride * w.element_size() for stride in w.stride()[1:])
    return pitches[0] == w.element_size() and not (w.data_ptr() | pitches[1] | w.stride(0) * w.element_size()) % 16


def traits_of(w: StoredWeights, groups: Groups, out: Tensor) -> tuple[str, ...]:
    holds = {ADDRESSABLE: _addressable(w.values), FEW_ROWS: groups.rows <= MOST_ROWS * groups.num_groups}
    return tuple(trait for trait, true in holds.items() if true)
