"""A model of an expert-parallel layer's traffic and time, from times measured on one GPU and assumed link speeds.

python -m scripts.scaling --network 25
"""

import argparse
import math
from typing import NamedTuple

GPUS = (8, 64, 256)
NODE = 8
MEMORY_GB_S = 3000  # an H100's copy bandwidth


class Layer(NamedTuple):
    """Times are one GPU's forward and backward in ms, as scripts/time_sharded.py prints them."""

    tokens: int  # on each GPU
    hidden: int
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
    "dsv3": Layer(8192, 7168, 256, 8, 31.6, 17.0, {1: 19.7, 2: 20.0, 4: 23.9}),
    "qwen3-235b": Layer(16384, 4096, 128, 8, 29.4, 14.8, {1: 18.3, 2: 19.6, 4: 22.7}),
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


def prediction(layer: Layer, gpus: int, links: Links) -> str:
    ep = min(gpus, layer.experts)
    per_token = copies(layer.experts, layer.k, ep)
    bf16, mxfp8 = (layer.tokens * per_token * bytes_of_a_copy(layer.hidden, layer.k, q) for q in (False, True))
    # Each byte on the wire is read from memory and written to it once more. One copy a token is in the sharded times.
    bf16_ms = layer.bf16_ms + 2 * bf16 / MEMORY_GB_S / 1e6 + link_ms(bf16, ep, links)
    packing, wire = 2 * mxfp8 * (1 - 1 / per_token) / MEMORY_GB_S / 1e6, link_ms(mxfp8, ep, links)
    # Of the shorter of compute and traffic, one chunk's share cannot be hidden.
    times = {n: packing + max(ms, wire) + min(ms, wire) / n for n, ms in layer.sharded_ms.items()}
    best = min(times, key=times.__getitem__)
    sent = " | ".join(f"{traffic * (1 - 1 / ep) / 1e9:.2f}" for traffic in (bf16, mxfp8))
    return f"{gpus} | {ep} | {per_token:.1f} | {sent} | {bf16_ms:.0f} | {times[1]:.0f} | {times[best]:.0f} ({best})"


def tables(links: Links) -> list[str]:
    measured = [
        "| layer | tokens | hidden | compiled bf16 | unsharded | sharded, 1 chunk | 2 chunks | 4 chunks |",
        "|---" * 8 + "|",
    ]
    predicted = [
        "| layer | GPUs | ep | copies | bf16 GB | MXFP8 GB | bf16 ms | MXFP8 ms | with overlap, ms (chunks) |",
        "|---" * 9 + "|",
    ]
    for name, layer in LAYERS.items():
        times = " | ".join(f"{ms:.1f}" for ms in (layer.bf16_ms, layer.unsharded_ms, *layer.sharded_ms.values()))
        measured.append(f"| {name} | {layer.tokens} | {layer.hidden} | {times} |")
        predicted += [f"| {name} | {prediction(layer, gpus, links)} |" for gpus in GPUS]
    return ["\n".join(measured), "\n".join(predicted)]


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
