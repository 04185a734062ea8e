"""`export_tensors` on the codes of a full-size Qwen3-30B-A3B: the time of a whole stream, and the memory that it adds.

A "copied" stream is read as a server reads it, with a copy of each tensor on the device. Weights are random.
"""

import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

import moe_mx
from scripts.benchmarks import models
from scripts.benchmarks.lora import random_quantized


def stream(model: Any, format: str, copies: bool) -> dict[str, Any]:
    device, tensors, size = model.device, 0, 0
    room = torch.empty(max(x.nbytes for x in model.parameters()) * 2, dtype=torch.uint8, device=device)
    models.free_memory()
    held, start = models.peak_gib(), time.perf_counter()
    for _, x in moe_mx.export_tensors(model, format):
        tensors, size = tensors + 1, size + x.nbytes
        if copies:
            room[: x.nbytes].view(x.dtype).view(x.shape).copy_(x)
    room[0].item()
    seconds = time.perf_counter() - start
    right = size >= sum(x.nbytes for x in model.parameters())
    return {"seconds": seconds, "more_gib": models.peak_gib() - held, "tensors": tensors, "bytes": size, "right": right}


def main(argv: Sequence[str] | None = None) -> int:
    args = models.parser_for(__doc__, seconds=0).parse_args(argv)
    results, model = models.Results(args), random_quantized("qwen3-30b-a3b", "e4m3", args.device)
    for title, format, copies in [
        ("codes, first time", "e4m3", False),
        ("codes", "e4m3", False),
        ("codes, copied", "e4m3", True),
        ("bf16, copied", "bf16", True),
    ]:
        row = stream(model, format, copies)
        line = f"{row['tensors']} tensors  {row['bytes'] / 2**30:.1f} GiB  {row['seconds']:.2f} s"
        results.add(f"{title:<19}{line}  {row['more_gib']:.2f} GiB more", row | {"what": title})
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
