"""Makes FSDP2 gather experts in MXFP8: each rank quantizes its own shard, and codes and scales travel."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from moe_mx.config import Settings, Unquantized, encode, resolve
from moe_mx.formats.gathered import assembled
from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, Region
from moe_mx.nn.frozen import PROJECTIONS, is_frozen
from moe_mx.parallel.finding import described_mlp, routed_experts
from moe_mx.torch_internals import extend_all_gather, fsdp_shards, local_part, was_gathered, whole_shape


def keeps_tiles_whole(shape: torch.Size, dim: int, ranks: int) -> bool:
    return shape[dim] % (ranks * TILE if dim >= len(shape) - 2 and ranks > 1 else ranks) == 0


def gather_mxfp8(module: nn.Module) -> None:
    """Makes FSDP2 gather the matrices of the routed experts in `module` as codes and scales, at half the bytes.

    Call it after `fully_shard` has taken those experts, and before the first forward. Parameters, gradients, optimizer
    state and checkpoints stay as they are. If it raises, nothing has changed.
    """
    if not (experts := routed_experts(module)):
        raise ValueError(f"{type(module).__name__} holds no routed experts to gather in MXFP8")
    gather_experts(module, experts)


def gather_experts(module: nn.Module, experts: Mapping[str, nn.Module]) -> None:
    sharded = [inner for inner in module.modules() if isinstance(inner, FSDPModule)]
    shards = {id(shard.sharded_param): shard for inner in sharded for shard in fsdp_shards(inner)}
    chosen = []
    for prefix, owner in experts.items():
        for name, parameter in owner.named_parameters(prefix):
            if name.rpartition(".")[2] in PROJECTIONS and not is_frozen(owner):  # those hold codes already
                shard: Any = shards.get(id(parameter))
                if obstacle := _shard_obstacle(shard) or _settings_obstacle(owner, _settings(owner, shard.device)):
                    raise ValueError(f"cannot gather {name} in MXFP8: {obstacle}")
                chosen.append((shard, owner))
    for shard, owner in chosen:
        # FSDP2 calls this before its first gather, and whenever the local tensor may have become another.
        shard.reset_sharded_param = functools.partial(_reset_and_extend, shard, owner)
        shard.reset_sharded_param()


def _shard_obstacle(shard: Any) -> str | None:
    if shard is None or was_gathered(shard):
        return "this must come after fully_shard on a module that holds it, and before the first forward"
    shape, dim, ranks = whole_shape(shard), shard.fsdp_placement.dim, shard.mesh_info.mesh.shape[-1]
    if not keeps_tiles_whole(shape, dim, ranks):
        return (
            f"FSDP2 cuts dimension {dim} of {list(shape)} among {ranks} ranks, but each must get equally many whole "
            f"experts, or a multiple of {TILE} rows or columns, which share a scale. Choose another dimension with "
            "shard_placement_fn, shard over fewer ranks, or gather floats"
        )
    if len(shape) == 4 and shape[2] % TILE:
        return f"a rank's part of the intermediate size is {shape[2]}, but must be a multiple of {TILE}"
    if shard.post_forward_mesh_info not in (None, shard.mesh_info):
        return "reshard_after_forward is a number, but must be True or False"
    if shard.offload_to_cpu:
        return "FSDP2 offloads it to the CPU, and would then look for our quantizer on a copy that lacks it"
    return None


def _settings(experts: nn.Module, device: torch.device) -> Settings | None:
    mlp = described_mlp(experts)
    return None if mlp is None else resolve(encode(mlp.config), device)


def _settings_obstacle(experts: nn.Module, s: Settings | None) -> str | None:
    if s is None:
        return f"{type(experts).__name__} has a forward of its own, which needs floats: call convert first"
    if isinstance(getattr(described_mlp(experts), "config", None), Unquantized):
        return "it holds merged adapters, which codes would round away: gather floats"
    if s.weights != "e4m3":
        return f"its Config has weights={s.weights!r}, which are rounded from floats"
    if s.tile is not Region.TILE:
        return (
            "its scales are strict, so forward and backward need different codes, which together are as large as "
            'bfloat16. Pass Config(scales="shared"), or gather floats'
        )
    return None


def _reset_and_extend(shard: Any, experts: nn.Module) -> None:
    type(shard).reset_sharded_param(shard)
    extension = _Extension(shard, experts)
    extend_all_gather(shard, extension.quantize, extension.assemble)


class _Extension:
    def __init__(self, shard: Any, experts: nn.Module) -> None:
        self.shard, self.experts = shard, experts

    def quantize(
        self, mesh: DeviceMesh, shape: torch.Size, strides: Any, module: nn.Module, policy: MixedPrecisionPolicy
    ) -> tuple[tuple[Tensor], Tensor]:
        """Returns this rank's codes for FSDP2 to gather, and the scales of all ranks.

        Those travel on their own, since FSDP2 can join only tensors of the shard's shape along a later dimension.
        """
        s, local = _settings(self.experts, self.shard.device), local_part(self.shard.sharded_param).detach()
        if obstacle := _settings_obstacle(self.experts, s):
            raise ValueError(f"cannot gather {type(self.experts).__name__} in MXFP8 any longer: {obstacle}")
        assert s is not None
        # Rounded as gathered floats would be, so that the codes are the same.
        w = local.to(policy.param_dtype or local.dtype)
        codes, blocked, _ = ops.quantize_weights(w.flatten(0, -3), s.tile, s.rounding, s.backend)
        mine = blocked[..., 0].unflatten(0, w.shape[:-2]).contiguous()
        scales = mine.new_empty((mesh.size(), *mine.shape))
        dist.all_gather_into_tensor(scales.view(-1), mine.view(-1), mesh.get_group())
        dim = self.shard.fsdp_placement.dim
        return (codes[..., : w.shape[-1]].reshape(w.shape).contiguous(),), scales.movedim(0, dim).flatten(dim, dim + 1)

    def assemble(
        self, gathered: tuple[Tensor], scales: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        return assembled(gathered[0], whole_shape(self.shard), scales, dtype, out)
