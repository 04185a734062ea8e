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


def _gated(function):
    return lambda h: function(h[:, : h.shape[1] // 2]) * h[:, h.shape[1] // 2 :]


def _gelu(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


def _gelu_tanh(x):
    return x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def _clamp(x, low, high):
    """A value on a limit passes its gradient on. torch's versions differ there."""
    return torch.where(x > high, high, torch.where(x < low, low, x))


def _gpt_oss(h):
    gate, up = _clamp(h[:, ::2], -torch.inf, 7), _clamp(h[:, 1::2], -7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _deepseek_v4(h):
    gate, up = h.chunk(2, 1)
    return F.silu(_clamp(gate, -torch.inf, 10)) * _clamp(up, -10, 10)


ACTIVATIONS = {
    "swiglu": _gated(F.silu),
    "geglu": _gated(_gelu),
    "geglu_tanh": _gated(_gelu_tanh),
    "reglu": _gated(torch.relu),
    "gpt_oss": _gpt_oss,
    "deepseek_v4": _deepseek_v4,
    "relu2": lambda h: torch.relu(h) ** 2,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": F.silu,
}


@torch.no_grad()
def experts(
    x,
    index,
    weights,
    gate_up,
    down,
    dy,
    scales,
    rounding="rceil",
    settle=None,
    *,
    activation=ACTIVATIONS["swiglu"],
    biases=None,
    fused=True,
    saved="high",
):
    """The layer, with its intermediates rounded to dy's dtype.

    Returns y, dx, dweights, dgate_up and ddown, and with `biases`, a pair, their gradients.
    `settle(product, rows, w, bias)` may replace the last bits of each `rows @ w + bias` that is quantized again.
    The fused route weights the activation, and the generic one the result.
    """
    row, tile = _quantizers(scales, rounding)
    y, dx, dweights, dgate_up, ddown, *dbiases = (
        torch.zeros(t.shape, dtype=torch.float64, device=t.device)
        for t in (x, x, weights, gate_up, down, *(biases or ()))
    )

    def stored(t):
        return t.to(dy.dtype).double()

    def inner(rows, w, bias=None):
        product = row(rows) @ tile(w.T).T + (0 if bias is None else bias.double())
        return stored(settle(product, rows, w, bias) if settle else product)

    for e in range(len(gate_up)):
        token, choice = torch.where(index == e)
        up_bias, down_bias = (biases[0][e], biases[1][e].double()) if biases else (None, 0)
        weight, dy_rows = weights[token, choice, None].double(), dy[token]
        h = inner(x[token], gate_up[e].T, up_bias)
        if fused:
            out = stored(stored(row(stored(activation(h) * weight)) @ tile(down[e]).T) + weight * down_bias)
            h = stored(fake_quantize(h, 1, 32, "rceil")) if saved == "mxfp8" else h
            da, dout = inner(dy_rows, down[e]), weight * dy_rows
            dweight = (da * activation(h)).sum(1) + (dy_rows.double() * down_bias).sum(1)
            a, da = stored(activation(h) * weight), da * weight
        else:
            a, dout = stored(activation(h)), (weight * dy_rows).to(dy.dtype)
            out = stored(row(a) @ tile(down[e]).T + down_bias)
            dweight, out = (out * dy_rows).sum(1), stored(out * weight)
            dy_rows, da = dout, inner(dout, down[e])
        with torch.enable_grad():
            dh = stored(torch.autograd.grad(activation(h.requires_grad_()), h, da)[0])
        y.index_add_(0, token, out)
        dx.index_add_(0, token, stored(row(dh) @ tile(gate_up[e].T).T))
        dweights[token, choice] = dweight
        dgate_up[e] = row(dh.T) @ tile(x[token].T).T
        ddown[e] = row(dy_rows.T) @ tile(a.T).T
        if biases:
            dbiases[0][e], dbiases[1][e] = dh.sum(0), dout.double().sum(0)
    return y, dx, dweights, dgate_up, ddown, *dbiases
