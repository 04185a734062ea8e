"""How a GEMM should come by its weights' codes, from what the host knows. Every way gives the same result."""

from torch import Tensor

from moe_mx.kernels.operands import Groups, StoredWeights

ADDRESSABLE = "weights and a result in aligned rows"
FEW_ROWS = "few rows for each expert"
LONG_TILES = "many rows for each expert, and weights to convert that are at least 2048 deep"
TRAITS = (ADDRESSABLE, FEW_ROWS, LONG_TILES)

# The mean rows of an expert up to which converting weights on each pass over them is faster than converting them once.
MOST_ROWS = 704
MOST_ROWS_IF_SHALLOW, SHALLOW = 512, 2048  # 16-bit weights of little depth, whose converting the products hide best
MOST_ROWS_IF_READY = 64
LEAST_DEPTH_TO_ACTIVATE = 2048  # a tile's products then outlast the activation of the one before


def is_transposed(w: Tensor) -> bool:
    """Whether the depth of weights [E, rows, depth] is their outer dimension in memory."""
    return w.stride(2) != 1


def is_ready(w: StoredWeights) -> bool:
    """Whether the tensor cores can read the weights as they are."""
    return w.scales is not None and not w.packed and not is_transposed(w.values)


def _addressable(w: Tensor, out: Tensor) -> bool:
    """TMA copies rows that are contiguous, and start at multiples of 16 bytes."""
    experts, rows, depth = (w.mT if is_transposed(w) else w).stride()
    pitches = [rows * w.element_size(), out.shape[1] * out.element_size()]
    pitches += [experts * w.element_size()] * (len(w) > 1)
    in_sixteens = not any(each % 16 for each in (w.data_ptr(), out.data_ptr(), *pitches))
    return depth == 1 and in_sixteens and all(pitches) and w.numel() > 0


def traits_of(w: StoredWeights, groups: Groups, out: Tensor) -> tuple[str, ...]:
    shallow = w.values.element_size() == 2 and w.values.shape[2] <= SHALLOW
    most = MOST_ROWS_IF_READY if is_ready(w) else MOST_ROWS_IF_SHALLOW if shallow else MOST_ROWS
    addressable = _addressable(w.values, out) and w.packed in (None, 1 if is_transposed(w.values) else 2)
    holds = {ADDRESSABLE: addressable, FEW_ROWS: groups.rows <= most * groups.num_groups}
    return tuple(trait for trait, true in holds.items() if true)


def hides_activation(w: StoredWeights, traits: tuple[str, ...]) -> bool:
    """Whether `LONG_TILES` holds, given the weights' other traits."""
    return FEW_ROWS not in traits and not is_ready(w) and w.values.shape[2] >= LEAST_DEPTH_TO_ACTIVATE
