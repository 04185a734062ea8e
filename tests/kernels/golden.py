"""Holds a back end to the golden vectors."""

import torch

import moe_mx


def assert_golden_bytes(case, device, backend):
    x = case["x"].to(getattr(torch, case["source_dtype"])).to(device)
    q = moe_mx.quantize(x, case["axis"], case["format"], case["mode"], backend=backend)
    codes = q.data.view(torch.uint8).cpu()
    if case["format"] == "e2m1":
        pairs = torch.stack([codes & 15, codes >> 4], q.dim)
        codes = pairs.flatten(q.dim - 1, q.dim).narrow(q.dim, 0, x.shape[q.dim])
    assert torch.equal(q.scales.view(torch.uint8).cpu(), case["scales"])
    assert torch.equal(codes, case["data"])
