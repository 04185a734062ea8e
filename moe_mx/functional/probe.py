"""The probe: what quantization does to each product of a model's own step."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_mx.config import Settings
from moe_mx.formats.weight import Weight
from moe_mx.kernels import ops, registry
from moe_mx.kernels.operands import Groups, Region, Tokens
from moe_mx.torch_internals import local_part

PRODUCTS = ("forward", "dgrad", "wgrad")


@dataclass
class Tally:
    """Sums over every run of one product. The counts take in both of its factors."""

    signal: float = 0.0
    noise: float = 0.0
    values: int = 0
    flushed: int = 0
    changed: int = 0

    def _rounded(self, x: Tensor, region: Region, s: Settings) -> Tensor:
        def under(region: Region) -> Tensor:
            return _dequantize(*ops.quantize(x[None], region, s.rounding, "auto"))

        rounded = under(region)
        self.values += x.numel()
        self.flushed += int(((rounded == 0) & (x != 0)).sum())
        self.changed += 0 if region is Region.BLOCK else int((rounded != under(Region.BLOCK)).sum())
        return rounded

    def add(self, a: Tensor, b: Tensor, s: Settings) -> None:
        """The product a b^T, in which a's scales go by rows and b's by tiles."""
        with torch.autocast(a.device.type, enabled=False):
            exact = a.float() @ b.float().T
            error = self._rounded(a, s.row, s) @ self._rounded(b, s.tile, s).T - exact
        self.signal += float(torch.linalg.vector_norm(exact, dtype=torch.float64)) ** 2
        self.noise += float(torch.linalg.vector_norm(error, dtype=torch.float64)) ** 2

    def figures(self) -> dict[str, float]:
        snr = 10 * (torch.tensor(self.signal, dtype=torch.float64) / self.noise).log10() if self.noise else math.inf
        values = max(self.values, 1)
        return {"snr_db": float(snr), "flushed": self.flushed / values, "changed": self.changed / values}


class Report:
    """What `probe` found. Print it for a table.

    For each weight and product, `snr_db` compares the product of the quantized factors with that of the unquantized.
    `flushed` is the share of the factors' values that became zero, and `changed` the share that strict scales would
    have rounded otherwise.
    """

    def __init__(self) -> None:
        self._tallies: dict[str, dict[str, Tally]] = {}

    def _rows(self) -> Iterator[tuple[str, str, dict[str, float]]]:
        for name, tallies in self._tallies.items():
            yield from ((name, product, tallies[product].figures()) for product in PRODUCTS if product in tallies)

    def as_dict(self) -> dict[str, float]:
        """Flat, as wandb takes it: `numerics/WEIGHT/PRODUCT/FIGURE`."""
        rows = self._rows()
        return {f"numerics/{name}/{product}/{key}": x for name, product, row in rows for key, x in row.items()}

    def __str__(self) -> str:
        if not self._tallies:
            return "No MXFP8 product ran under the probe."
        width = max(map(len, [*self._tallies, "weight"]))
        lines = [f"{'weight':<{width}}  product  SNR dB  flushed  changed"]
        for name, product, row in self._rows():
            lines.append(f"{name:<{width}}  {product:<7}{row['snr_db']:8.1f}{row['flushed']:9.3%}{row['changed']:9.3%}")
        return "\n".join(lines)


class Forward(NamedTuple):
    """What wgrad needs of a forward pass. x waits on the host, so that the probe fits wherever the step does."""

    name: str
    key: tuple[tuple[int, ...], list[int]]
    x: Tensor


class Observer:
    """The operators show it their unquantized operands."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.report = model, Report()
        self._waiting: list[Forward] = []

    def _name(self, w: Weight) -> str:
        # Looked up on every call, as FSDP2 swaps a module's parameters while it runs.
        for name, parameter in self.model.named_parameters():
            if local_part(parameter).data_ptr() == w.data.data_ptr():
                return name
        return "other " + "x".join(map(str, w.data.mT.shape))

    def _add(self, name: str, product: str, a: Tensor, b: Tensor, s: Settings) -> None:
        if a.numel() and b.numel():
            self.report._tallies.setdefault(name, {}).setdefault(product, Tally()).add(a, b, s)

    def forward(self, tokens: Tokens, w: Weight, groups: Groups, s: Settings) -> None:
        name, starts, x, values = self._name(w), groups.starts.tolist(), _rows_of(tokens), w.values()
        for expert, (first, end) in enumerate(pairwise(starts)):
            self._add(name, "forward", x[first:end], values[expert], s)
        self._waiting.append(Forward(name, (w.shape, starts), x.to("cpu", copy=True)))

    def backward(self, tokens: Tokens, w: Weight, groups: Groups, s: Settings, dgrad: bool, wgrad: bool) -> None:
        name, starts, dy, values = self._name(w), groups.starts.tolist(), _rows_of(tokens), w.values()
        # A saved-tensor hook may have moved w, which then has no name. The latest forward that fits is its own.
        fitting = [i for i, forward in enumerate(self._waiting) if forward.key == (w.shape, starts)]
        x = None
        if fitting:
            name, _, x = self._waiting.pop(max(fitting, key=lambda i: (self._waiting[i].name == name, i)))
        for expert, (first, end) in enumerate(pairwise(starts)):
            if dgrad:
                self._add(name, "dgrad", dy[first:end], values[expert].T, s)
            if wgrad and x is not None:
                self._add(name, "wgrad", dy[first:end].T, x[first:end].to(dy.device).T, s)


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return ops.dequantize(codes, scales, codes.shape[2], "e4m3", torch.float32, "auto")[0]


def _rows_of(tokens: Tokens) -> Tensor:
    values = tokens.values if tokens.scales is None else _dequantize(tokens.values[None], tokens.scales[None])
    return values if tokens.gather is None else values[tokens.gather]


observer: Observer | None = None  # for the whole process, since backward runs on autograd's own threads


@contextlib.contextmanager
def probe(model: nn.Module) -> Iterator[Report]:
    """Measures every MXFP8 product of the forward and backward passes inside it, and changes none of their results.

    `model` gives the weights their names. A probed step is slow and waits for the GPU, so probe few.
    """
    global observer
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if observer is not None:
        raise RuntimeError("a probe is already open; one at a time can run")
    observer = Observer(model)
    try:
        with registry.watching():  # a launch plan would skip the observer
            yield observer.report
    finally:
        observer = None
