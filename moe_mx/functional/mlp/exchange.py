"""Dispatch and combine: how tokens reach their experts, and how the results come back."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from moe_mx.kernels.operands import Tokens


class Batch(NamedTuple):
    """Tokens that have reached their experts. They have either `ids`, or `offs` if they are sorted already."""

    x: Tokens
    weights: Tensor | None  # of each slot, or of each sorted row
    ids: Tensor | None  # [tokens, k]: each slot's expert
    offs: Tensor | None  # int32 [E]: each expert's end row
    rows: int  # at most this many slots name an expert


class Exchange(Protocol):
    """Tokens travel in numbered parcels, so that the experts can work on one while the next is on its way."""

    def receive(self, number: int, parcel: Any, x: Tensor, weights: Tensor | None) -> Batch: ...

    def send_back(self, number: int, rows: Tensor) -> Tensor:
        """Starts to return a row for each token of a batch: its result, or one of its gradients."""

    def combine(self, results: list[Tensor]) -> Tensor:
        """Each token's result, from what `send_back` returned for each batch."""

    def dispatch_gradient(self, dy: Tensor) -> list[Any]:
        """A parcel for each batch."""

    def receive_gradient(self, parcel: Any) -> Tokens: ...

    def join(self, gradients: list[Tensor]) -> Tensor:
        """The gradient of x or of the weights, from what `send_back` returned for each batch."""


class Local:
    """On one GPU nothing travels. The one parcel is the `ids` and the `offs`."""

    def receive(self, number: int, parcel: Any, x: Tensor, weights: Tensor | None) -> Batch:
        ids, offs = parcel
        return Batch(Tokens(x), weights, ids, offs, x.shape[0] if ids is None else ids.numel())

    def send_back(self, number: int, rows: Tensor) -> Tensor:
        return rows

    def combine(self, results: list[Tensor]) -> Tensor:
        return results[0]

    def dispatch_gradient(self, dy: Tensor) -> list[Any]:
        return [dy]

    def receive_gradient(self, parcel: Any) -> Tokens:
        return Tokens(parcel)

    def join(self, gradients: list[Tensor]) -> Tensor:
        return gradients[0]


LOCAL = Local()
