"""The numerics of docs/numerics.md in float64, one expert at a time. It shares no code with the library."""

import torch
import torch.nn.functional as F


def fake_quantize(x, height, width, rounding):
    """x [rows, depth] rounded to MXFP8, with one scale for each height x width region."""
    rows, depth = x.shape
    if not x.numel():
        return x.double()
    padded = F.pad(x.double(), (0, -depth % width, 0, -rows % height))
    regions = padded.view(-1, height, padded.shape[1] // width, width)
    amax = regions.abs().amax((1, 3), keepdim=True)
    fraction, exponent = torch.frexp(amax)  # 448 is 0.875 * 2^9
    exponent = exponent - 9 + (fraction > 0.875 if rounding == "rceil" else 0)
    scale = _two_to(exponent.clamp(min=-127)).masked_fill(~amax.isfinite(), torch.nan)
    scaled = (regions / scale).clamp(-448, 448)
    step = _two_to((torch.frexp(scaled)[1] - 4).clamp(-9, 5))
    return ((scaled / step).round() * step * scale).view(padded.shape)[:rows, :depth]


def _two_to(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def _quantizers(scales, rounding):
    row, tile = {"shared": ((1, 128), (128, 128)), "strict": ((1, 32), (1, 32))}[scales]
    return (lambda x: fake_quantize(x, *row, rounding)), (lambda x: fake_quantize(x, *tile, rounding))


def spans(offs):
    ends = offs.tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@torch.no_grad()
def grouped_mm(x, w, dy, offs, scales, rounding="rceil", wgrad="mxfp8"):
    """Returns y, dx and dw for w [E, K, N]."""
    row, tile = _quantizers(scales, rounding)
    y, dx, dw = (torch.zeros(t.shape, dtype=torch.float64, device=t.device) for t in (dy, x, w))
    for e, rows in enumerate(spans(offs)):
        if rows.start < rows.stop:
            y[rows] = row(x[rows]) @ tile(w[e].T).T
            dx[rows] = row(dy[rows]) @ tile(w[e]).T
            dw[e] = tile(x[rows].T) @ row(dy[rows].T).T if wgrad == "mxfp8" else x[rows].double().T @ dy[rows].double()
    return y, dx, dw


@torch.no_grad()
def experts(x, index, weights, gate_up, down, dy, scales, rounding="rceil", settle=None):
    """The fused layer, with its intermediates rounded to dy's dtype. Returns y, dx, dweights, dgate_up and ddown.

    `settle(product, rows, w)` may replace the last bits of each product `rows @ w` that is quantized again.
    """
    row, tile = _quantizers(scales, rounding)
    y, dx, dweights, dgate_up, ddown = (
        torch.zeros(t.shape, dtype=torch.float64, device=t.device) for t in (x, x, weights, gate_up, down)
    )

    def stored(t):
        return t.to(dy.dtype).double()

    def inner(rows, w):
        product = row(rows) @ tile(w.T).T
        return stored(settle(product, rows, w) if settle else product)

    for e in range(len(gate_up)):
        token, choice = torch.where(index == e)
        h = inner(x[token], gate_up[e].T).requires_grad_()
        weight = weights[token, choice, None].double().requires_grad_()
        with torch.enable_grad():
            gate, up = h.chunk(2, 1)
            a = F.silu(gate) * up * weight
        dh, dweight = torch.autograd.grad(a, (h, weight), inner(dy[token], down[e]))
        a, dh = stored(a), stored(dh)
        y.index_add_(0, token, stored(row(a) @ tile(down[e]).T))
        dx.index_add_(0, token, stored(row(dh) @ tile(gate_up[e].T).T))
        dweights[token, choice] = dweight[:, 0]
        dgate_up[e] = row(dh.T) @ tile(x[token].T).T
        ddown[e] = row(dy[token].T) @ tile(a.T).T
    return y, dx, dweights, dgate_up, ddown
