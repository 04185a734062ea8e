"""A model of an expert-parallel layer's traffic and time, from times measured on one GPU and assumed link speeds.

python -m scripts.experiments.scaling --network 25
"""

import argparse
import math
from typing import NamedTuple

GPUS = (8, 64, 256)
NODE = 8
MEMORY_GB_S = 3000  # an H100's copy bandwidth


class Layer(NamedTuple):
    """Times are one GPU's forward and backward in ms, as scripts.benchmarks.sharded prints them."""

    tokens: int  # on each GPU
    hidden: int
    intermediate: int
    experts: int
    k: int
    bf16_ms: float
    unsharded_ms: float
    sharded_ms: dict[int, float]  # by the number of chunks


class Links(NamedTuple):
    """GB/s out of each GPU."""

    nvlink: float = 360
    network: float = 40


LAYERS = {
    "dsv3": Layer(8192, 7168, 2048, 256, 8, 32.3, 16.4, {1: 19.4, 2: 20.3, 4: 23.7}),
    "qwen3-235b": Layer(16384, 4096, 1536, 128, 8, 29.9, 14.8, {1: 18.0, 2: 19.4, 4: 21.9}),
}


def copies(experts: int, k: int, ep: int) -> float:
    """How many ranks a token goes to, on average, if it picks k distinct experts uniformly."""
    return ep * (1 - math.comb(experts - experts // ep, k) / math.comb(experts, k))


def bytes_of_a_copy(hidden: int, k: int, quantized: bool) -> int:
    """Over all four all-to-alls."""
    values, scales = (hidden, math.ceil(hidden / 32)) if quantized else (2 * hidden, 0)
    rows = (values, scales + 6 * k, 2 * hidden, values, scales, 2 * hidden, 4 * k)
    return sum(16 * math.ceil(row / 16) for row in rows)


def link_ms(traffic: float, ep: int, links: Links) -> float:
    """NVLink and the network carry their shares of the bytes at the same time."""
    near = min(ep, NODE)
    return traffic / ep * max((near - 1) / links.nvlink, (ep - near) / links.network) / 1e6


def exchange(layer: Layer, ep: int, links: Links) -> tuple[list[float], float, dict[int, float]]:
    """The bytes that a GPU sends with each wire, bf16's ms, and MXFP8's ms by the number of chunks."""
    per_token = copies(layer.experts, layer.k, ep)
    bf16, mxfp8 = (layer.tokens * per_token * bytes_of_a_copy(layer.hidden, layer.k, q) for q in (False, True))
    # Each byte on the wire is read from memory and written to it once more. One copy a token is in the sharded times.
    bf16_ms = layer.bf16_ms + 2 * bf16 / MEMORY_GB_S / 1e6 + link_ms(bf16, ep, links)
    packing, wire = 2 * mxfp8 * (1 - 1 / per_token) / MEMORY_GB_S / 1e6, link_ms(mxfp8, ep, links)
    # Of the shorter of compute and traffic, one chunk's share cannot be hidden.
    times = {n: packing + max(ms, wire) + min(ms, wire) / n for n, ms in layer.sharded_ms.items()}
    return [traffic * (1 - 1 / ep) for traffic in (bf16, mxfp8)], bf16_ms, times


def prediction(layer: Layer, gpus: int, links: Links) -> str:
    ep = min(gpus, layer.experts)
    traffic, bf16_ms, times = exchange(layer, ep, links)
    best, sent = min(times, key=times.__getitem__), " | ".join(f"{each / 1e9:.2f}" for each in traffic)
    per_token = copies(layer.experts, layer.k, ep)
    return f"{gpus} | {ep} | {per_token:.1f} | {sent} | {bf16_ms:.0f} | {times[1]:.0f} | {times[best]:.0f} ({best})"


def fsdp_bytes(weights: int, ranks: int, quantized: bool) -> float:
    """What a rank sends for two gathers of these weights and one reduce-scatter of their gradient in bf16."""
    gathered = 1 + 1 / 128**2 if quantized else 2
    return weights * (2 * gathered + 2) * (1 - 1 / ranks)


def fsdp_prediction(layer: Layer, gpus: int, ep: int, links: Links) -> str:
    """With `ep` at least a node, the ranks that FSDP2 shards an expert over are all on different nodes."""
    weights = layer.experts // ep * 3 * layer.hidden * layer.intermediate
    traffic = [fsdp_bytes(weights, gpus // ep, quantized) for quantized in (False, True)]
    (_, tokens), _, times = exchange(layer, ep, links)
    on_network = tokens * (ep - NODE) / (ep - 1)
    # Gathers and reductions hide behind the rest, but share the network with the all-to-alls.
    ms = [max(min(times.values()), (each + on_network) / links.network / 1e6) for each in traffic]
    return " | ".join([str(gpus), str(ep), *(f"{each / 1e9:.2f}" for each in traffic), *(f"{t:.0f}" for t in ms)])


def tables(links: Links) -> list[str]:
    measured = [
        "| layer | tokens | hidden | compiled bf16 | unsharded | sharded, 1 chunk | 2 chunks | 4 chunks |",
        "|---" * 8 + "|",
    ]
    predicted = [
        "| layer | GPUs | ep | copies | bf16 GB | MXFP8 GB | bf16 ms | MXFP8 ms | with overlap, ms (chunks) |",
        "|---" * 9 + "|",
    ]
    with_fsdp = [
        '| layer | GPUs | ep | GB, gathering bf16 | `gather="mxfp8"` | ms, gathering bf16 | `gather="mxfp8"` |',
        "|---" * 7 + "|",
    ]
    for name, layer in LAYERS.items():
        times = " | ".join(f"{ms:.1f}" for ms in (layer.bf16_ms, layer.unsharded_ms, *layer.sharded_ms.values()))
        measured.append(f"| {name} | {layer.tokens} | {layer.hidden} | {times} |")
        predicted += [f"| {name} | {prediction(layer, gpus, links)} |" for gpus in GPUS]
        with_fsdp += [f"| {name} | {fsdp_prediction(layer, GPUS[-1], ep, links)} |" for ep in (8, 32, 64)]
    return ["\n".join(table) for table in (measured, predicted, with_fsdp)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, speed in Links()._asdict().items():
        parser.add_argument(f"--{name}", type=float, default=speed, help=f"GB/s out of each GPU (default {speed})")
    links = Links(**vars(parser.parse_args()))
    if not all(speed > 0 for speed in links):
        parser.error("link speeds must be above 0")
    print(*tables(links), sep="\n\n")


if __name__ == "__main__":
    main()
