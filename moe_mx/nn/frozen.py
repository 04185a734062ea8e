"""Experts that hold codes in place of floats.

A projection's parameter holds its codes, [E, out, in] whatever the module's own layout, and `<name>_scales` holds its
scales. Both are plain integer tensors, so casts of the model pass them by, and whatever moves, shards or saves
parameters takes them along. float32 scales are kept as their bits.

In a trainable module the parameter is a `TrainableCodes`, which holds its scales itself. Its `state_dict` has a frozen
module's tensors, and the remainders beside them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_mx import checks
from moe_mx.formats.codes import Codes
from moe_mx.formats.gathered import local
from moe_mx.formats.trainable import REMAINDER, TrainableCodes, spread_like, stored_form
from moe_mx.formats.weight import LowRank
from moe_mx.kernels.operands import TILE, round_up
from moe_mx.nn.dcp import guard_dcp, when_loaded
from moe_mx.torch_internals import SeesCastsAndState, allow_integer_parameters, parameters_in

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


@dataclasses.dataclass(frozen=True)
class Frozen:
    """What the tensors of a quantized module do not say."""

    format: str
    shapes: Mapping[str, tuple[int, ...]]  # [E, out, in] of each projection's floats
    dtype: torch.dtype  # of those floats, when they were quantized
    transposed: bool  # the module kept its floats as [E, in, out]
    # Files scale gate and up apart. Where a tile would hold rows of both, zeros pad each to whole tiles.
    padded: bool = False
    exact_in_tiles: bool = True  # if not, the module runs with strict scales
    trainable: bool = False

    @property
    def intermediate(self) -> int:
        return self.shapes["down_proj"][2]

    def stored_shape(self, name: str) -> tuple[int, ...]:
        experts, rows, depth = self.shapes[name]
        size = round_up(self.intermediate, TILE) if self.padded else None
        return (experts, rows, size or depth) if name == "down_proj" else (experts, 2 * size if size else rows, depth)

    def pad(self, x: Tensor, dim: int) -> Tensor:
        """Pads a dimension that spans the intermediate size, once or twice."""
        if not self.padded:
            return x
        x = x.movedim(dim, -1).unflatten(-1, (-1, self.intermediate))
        return F.pad(x, (0, -self.intermediate % TILE)).flatten(-2).movedim(-1, dim)

    def pad_factors(self, name: str, factors: LowRank) -> LowRank:
        a, b = factors
        return LowRank(self.pad(a, 2), b) if name == "down_proj" else LowRank(a, self.pad(b, 1))

    def unpad(self, name: str, w: Tensor) -> Tensor:
        """A projection's [E, out, in], from its stored shape."""
        if not self.padded:
            return w
        if name == "down_proj":
            return w[..., : self.intermediate]
        return w.unflatten(1, (2, -1))[:, :, : self.intermediate].flatten(1, 2)


class Casts(SeesCastsAndState):
    """A child of quantized experts. It follows the casts that pass their codes by."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def convert(self, fn: Callable[[Tensor], Tensor], apply: object) -> None:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype


def float_dtype(module: Any) -> torch.dtype:
    """The dtype that the floats of quantized experts would have now. Released pickles know only their first."""
    return getattr(module, "moe_mx_casts", module.moe_mx_frozen).dtype


def plain_attribute(module: nn.Module, name: str) -> Any:
    """Or None. A module's own lookup is slow to fail, and this runs several times in every call of a layer."""
    return getattr(module, name, None) if torch.compiler.is_dynamo_compiling() else module.__dict__.get(name)


def frozen_of(module: nn.Module) -> Frozen | None:
    return plain_attribute(module, "moe_mx_frozen")


def is_frozen(module: nn.Module) -> bool:
    return "moe_mx_frozen" in vars(module)


def describe(module: Any) -> str:
    frozen = module.moe_mx_frozen
    strict = "" if frozen.exact_in_tiles else " under strict scales, since shared ones cannot hold their range"
    return f"{'trainable' if frozen.trainable else 'frozen'} {frozen.format} codes{strict}"


def projections(module: nn.Module) -> list[str]:
    return [name for name in PROJECTIONS if name in parameters_in(module)]


def codes_of(module: Any, name: str) -> Codes:
    if module.moe_mx_frozen.trainable:
        codes, scales, _ = stored_form(name, getattr(module, name)).values()
    else:
        codes, scales = getattr(module, name), getattr(module, f"{name}_scales")
    return Codes(codes, _from_bits(scales), module.moe_mx_frozen.format)


def _from_bits(scales: Tensor) -> Tensor:
    return scales.view(torch.float32) if scales.dtype == torch.int32 else scales


def parameters_of(codes: Codes) -> tuple[nn.Parameter, nn.Parameter]:
    scales = codes.scales.view(torch.int32) if codes.scales.is_floating_point() else codes.scales
    return nn.Parameter(codes.codes, requires_grad=False), nn.Parameter(scales, requires_grad=False)


def freeze(module: Any, frozen: Frozen, parameters: Mapping[str, tuple[nn.Parameter, nn.Parameter]]) -> None:
    """Replaces the floats of each projection by its codes and scales."""
    allow_integer_parameters()
    for name, (codes, scales) in parameters.items():
        module.register_parameter(name, codes)
        module.register_parameter(f"{name}_scales", scales)
    _describe_as(module, dataclasses.replace(frozen, trainable=False))


def make_trainable(module: Any, frozen: Frozen | None = None, done: dict[int, nn.Parameter] | None = None) -> None:
    """Replaces each projection's codes by trainable ones of the same values, or its floats, which `frozen` describes.

    done: what other modules got, by the id of the parameter that they had. Tied parameters stay tied.
    """
    own, done = frozen_of(module), {} if done is None else done
    frozen = own or frozen
    assert frozen is not None
    for name in () if frozen.trainable else frozen.shapes:
        if (key := id(getattr(module, name))) not in done:
            done[key] = nn.Parameter(_trainable(module, name, frozen))
        getattr(module, name).moe_mx_replaced_by = "quantize_experts"  # tells an optimizer that was made too early
        module.register_parameter(name, done[key])
        # Known to the module, since torch's checkpoints look up each name of a state_dict there.
        for end in ("_scales", REMAINDER):
            module.register_parameter(name + end, None)
    _describe_as(module, dataclasses.replace(frozen, format="e4m3", exact_in_tiles=True, trainable=True))


def _trainable(module: Any, name: str, frozen: Frozen) -> TrainableCodes:
    if not is_frozen(module):
        floats = getattr(module, name).detach()
        return TrainableCodes.of(floats.mT if frozen.transposed else floats)
    held = codes_of(module, name)
    if held.format != "e4m3":
        return TrainableCodes.of(held.values(torch.bfloat16)).to(float_dtype(module))  # type: ignore[return-value]
    codes, scales = (part.detach().contiguous() for part in held[:2])
    return TrainableCodes(codes, torch.zeros_like(codes, dtype=torch.int8), scales, float_dtype(module))


def _describe_as(module: Any, frozen: Frozen) -> None:
    module.moe_mx_frozen = frozen
    for name in frozen.shapes:
        if (bias := getattr(module, f"{name}_bias", None)) is not None:
            bias.requires_grad_(frozen.trainable)
    if not vars(module).get("moe_mx_hooked"):  # these outlast `thaw`
        module.moe_mx_hooked, module.moe_mx_casts = True, Casts(frozen.dtype).train(module.training)
        module.register_state_dict_post_hook(_after_saving)
        module.register_load_state_dict_pre_hook(_before_loading)
        module.register_load_state_dict_post_hook(_after_loading)
    measure_range(module)


def thaw(module: Any) -> None:
    """Replaces the codes by their values, in the module's own layout and dtype."""
    frozen = module.moe_mx_frozen
    values = {name: frozen.unpad(name, codes_of(module, name).values(float_dtype(module))) for name in frozen.shapes}
    for name, w in values.items():
        setattr(module, name, nn.Parameter((w.mT if frozen.transposed else w).contiguous(), requires_grad=False))
        delattr(module, f"{name}_scales")
    del module.moe_mx_frozen


def measure_range(module: Any) -> None:
    """Records whether shared scales can hold the module's values. Whoever writes its codes calls this."""
    frozen = module.moe_mx_frozen
    if frozen.format == "e2m1":
        exact = [_exact_on_all_ranks(codes_of(module, name)) for name in frozen.shapes]
        module.moe_mx_frozen = dataclasses.replace(frozen, exact_in_tiles=all(exact))


def _exact_on_all_ranks(stored: Any) -> bool:
    mesh = getattr(stored.codes, "device_mesh", None)
    if mesh is None:
        return stored.exact_in_tiles()
    if any(getattr(place, "dim", 0) for x in stored[:2] for place in x.placements):  # such a cut may cross tiles
        return Codes(stored.codes.full_tensor(), stored.scales.full_tensor(), stored.format).exact_in_tiles()
    local = Codes(stored.codes.to_local(), stored.scales.to_local(), stored.format)
    exact = torch.tensor(int(local.exact_in_tiles()), device=mesh.device_type)  # the codes may be offloaded
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(exact, torch.distributed.ReduceOp.MIN, group)
    return bool(exact)


def _after_saving(module: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """Under `keep_vars`, the parameters stay."""
    for name in projections(module):
        if (given := state.get(prefix + name)) is not None and given is not getattr(module, name):
            state |= stored_form(prefix + name, given)
            if is_frozen(module) and module.moe_mx_frozen.format == "e2m1":
                when_loaded[given] = functools.partial(_after_loading, module, None)
    guard_dcp(imports=True)


def _join(module: Any, name: str, state: dict[str, Tensor], key: str, missing: list[str]) -> None:
    """Makes one tensor of what a state_dict has for trainable codes. One of several files may have only some parts."""
    parameter, given = getattr(module, name), state.get(key)
    if given is not None and given.is_floating_point() and f"{key}_scales" not in state:  # not codes that were cast
        if module.moe_mx_frozen.transposed and not isinstance(local(given), TrainableCodes):
            state[key] = given.mT
        return
    own = stored_form(key, parameter)
    found = {part: state.pop(part) for part in own if part in state}
    for part, x in found.items():
        shape: dict[str, Any] = dict(zip(("experts", "out", "in"), own[part].shape, strict=True))
        checks.check_tensor(part, x, shape, (own[part].dtype,))
    missing += [part for part in own if part not in found and (found or part != key)]
    if found:
        like = next(iter(found.values()))
        codes, scales, remainder = (local(found.get(part, x)).to(like.device).contiguous() for part, x in own.items())
        if key in found and key + REMAINDER not in found:  # a stale one must not make a zero's magnitude negative
            remainder = torch.where(codes & 0x7F == 0, remainder.clamp(min=0), remainder)
        joined = TrainableCodes(codes, remainder, _from_bits(scales), parameter.dtype)
        state[key] = spread_like(like, joined, parameter.shape)


def _before_loading(module: Any, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    """`load_state_dict` would cast floats to bytes, and one kind of scales to the other, without a word."""
    for name in projections(module) if is_frozen(module) else ():
        if module.moe_mx_frozen.trainable:
            _join(module, name, state, prefix + name, missing=rest[2])
            continue
        for key in (name, f"{name}_scales"):
            given, own = state.get(prefix + key), getattr(module, key)
            if given is not None and given.dtype != own.dtype:
                raise ValueError(
                    f"{prefix}{key} has dtype {given.dtype} in the state_dict, but must be {own.dtype}, as these "
                    "experts are quantized. Load floats before quantize_experts, and codes into a model that was "
                    "quantized or loaded the way theirs was."
                )


def _after_loading(module: nn.Module, _: object) -> None:
    if is_frozen(module):
        measure_range(module)
