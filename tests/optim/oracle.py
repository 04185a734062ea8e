"""The optimizer in float64, one tile at a time, sharing no code with the library."""

import itertools

import torch


class Adafactor:
    """For matrices [count, rows, cols]. Nothing is rounded."""

    def __init__(self, weights, beta=0.95, momentum=0.0):
        self.weights, self.beta, self.state, self.skipped = weights.detach().cpu().double().clone(), beta, {}, 0
        self.momentum, self.velocity = momentum, torch.zeros_like(self.weights)

    def step(self, grad, lr, weight_decay=0.0):
        count, rows, cols = self.weights.shape
        grad = grad.cpu().double().reshape(count, rows, cols)
        for place in itertools.product(range(count), range(0, rows, 128), range(0, cols, 128)):
            tile = place[0], slice(place[1], place[1] + 128), slice(place[2], place[2] + 128)
            g = grad[tile]
            self.skipped += not g.isfinite().all()
            if g.isfinite().all() and g.any():
                steps, mean = self.state.get(place, (0, 0.0))
                # Sums of the running mean are running means of the sums.
                steps, mean = self.state[place] = steps + 1, self.beta * mean + (1 - self.beta) * g * g
                variance = mean.sum(1, True) * mean.sum(0, True) / mean.sum() / (1 - self.beta**steps)
                u = torch.where(variance > 0, g / variance.sqrt(), 0.0)
                u /= max(1.0, u.square().mean().sqrt())
                self.velocity[tile] = self.momentum * self.velocity[tile] + (1 - self.momentum) * u
                u = self.velocity[tile] / (1 - self.momentum**steps)
                self.weights[tile] -= lr * (u + weight_decay * self.weights[tile])


def values(codes, remainder, scales):
    """Of trainable codes: 8 codes of 256 steps each to a binade, and the least two binades equally spaced."""
    codes, remainder, scales = codes.cpu(), remainder.cpu(), scales.cpu()
    place = (codes % 128).double() * 256 + remainder.double()
    binade = (place // 2048).clamp(min=1)
    size = (place - 2048 * (binade - 1)) * 2.0 ** (binade - 7 - 11)
    scales = scales.double() if scales.is_floating_point() else 2.0 ** (scales.double() - 127)
    scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : codes.shape[1], : codes.shape[2]]
    return torch.where(codes >= 128, -size, size) * scales
