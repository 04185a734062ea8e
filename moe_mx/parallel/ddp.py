"""Keeps DDP away from what differs between ranks."""

from collections.abc import Iterable

from torch import nn


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """If `model` itself is wrapped in DDP, that neither broadcasts nor reduces these parameters and buffers."""
    hidden = getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    vars(model)["_ddp_params_and_buffers_to_ignore"] = list(dict.fromkeys([*hidden, *names]))
