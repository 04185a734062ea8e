"""Experts on given values, with a low-rank update, in float64 and one expert at a time. It shares no library code."""

import torch
import torch.nn.functional as F

from tests.integrations.checkpoints.published import E2M1
from tests.oracle import fake_quantize


class Product(torch.autograd.Function):
    """x w^T, where x and the result's gradient are rounded to MXFP8 in runs of `width`, and w is not rounded."""

    @staticmethod
    def forward(ctx, x, w, width, exact_wgrad):
        rounded = fake_quantize(x, 1, width, "rceil")
        ctx.save_for_backward(x if exact_wgrad else rounded, w)
        ctx.width, ctx.exact_wgrad = width, exact_wgrad
        return rounded @ w.T

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        rounded = fake_quantize(dy, 1, ctx.width, "rceil")
        return rounded @ w, (dy if ctx.exact_wgrad else rounded).T @ x, None, None


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def gpt_oss(h):
    gate, up = h[:, ::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def experts(x, index, weights, up, down, scales, activation=swiglu, biases=(None, None), exact_wgrad=False):
    """up and down: float64 [E, out, in]. The result is in autograd."""
    y, width = torch.zeros(x.shape, dtype=torch.float64), {"shared": 128, "strict": 32}[scales]
    up_bias, down_bias = (w.new_zeros(w.shape[:2]) if b is None else b for w, b in zip((up, down), biases, strict=True))
    for e in range(len(up)):
        token, choice = torch.where(index == e)
        weight = weights[token, choice, None].double()
        a = activation(Product.apply(x[token].double(), up[e], width, exact_wgrad) + up_bias[e]) * weight
        y = y.index_add(0, token, Product.apply(a, down[e], width, exact_wgrad) + weight * down_bias[e])
    return y


def in_tiles(w):
    return torch.stack([fake_quantize(matrix, 128, 128, "rceil") for matrix in w.detach().cpu()])


def in_mxfp4(w):
    """To the nearest of e2m1's values, with ties to the even code, under the least scale that clips nothing."""
    depth = w.shape[-1]
    blocks = F.pad(w.detach().cpu().double(), (0, -depth % 32)).unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-127).exp2()
    even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = even_first[((blocks / scale).abs()[..., None] - even_first).abs().argmin(-1)]
    return (nearest * blocks.sign() * scale).flatten(-2)[..., :depth]


ROUNDED = {"e4m3": in_tiles, "e2m1": in_mxfp4}
