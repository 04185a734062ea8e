"""Lets `load_state_dict` take the names that `save_pretrained` writes.

For many families those are not the model's own: each expert has tensors of its own, and blocks are renamed. `Trainer`
resumes by loading such files with `strict=False`, which would leave the experts as they were.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from moe_mx.integrations.checkpoints.saved import load_saved_codes


def load_saved_names(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook before `load_state_dict`. `state` may be one of several files, and hold only a part of a parameter."""
    load_saved_codes(model, state, prefix)
    own = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    if all(key.removeprefix(prefix) in own for key in state if key.startswith(prefix)):
        return
    for name, tensor in own.items():
        if prefix + name in state or not tensor.is_floating_point():
            continue
        outline = torch.empty(tensor.shape, device="meta")
        saved = revert_weight_conversion(model, {name: outline})
        given = {key: state.pop(prefix + key) for key in saved if prefix + key in state and key not in own}
        if any(saved[key] is outline for key in given):
            (state[prefix + name],) = given.values()
        elif given:
            _write_parts(model, name, tensor.detach(), given)
            if len(given) == len(saved):
                state[prefix + name] = tensor


def _write_parts(model: Any, name: str, tensor: Tensor, given: dict[str, Tensor]) -> None:
    """Saving the positions of the tensor's values shows where each saved value belongs."""
    way_out = "load the checkpoint with from_pretrained"
    if type(tensor) is not Tensor or tensor.is_meta:
        raise ValueError(f"{name} is sharded, offloaded or quantized, so its saved parts cannot be joined: {way_out}")
    dtype = torch.int32 if tensor.numel() < 2**31 else torch.int64
    positions = torch.arange(tensor.numel(), dtype=dtype, device=tensor.device).view(tensor.shape)
    places = revert_weight_conversion(model, {name: positions})
    for key, part in given.items():
        if part.shape != places[key].shape:
            raise ValueError(f"{key} has shape {list(part.shape)}, but must be {list(places[key].shape)}; or {way_out}")
        tensor.view(-1)[places[key]] = part.to(tensor)
