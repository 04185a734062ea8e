"""The device meshes of a `Layout`."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from moe_mx.parallel.agreement import gather


def select_device(device_type: str) -> None:
    """As a DeviceMesh would, but before the first collective, which would otherwise run on GPU 0 on every rank."""
    if device_type == "cuda" and torch.cuda.is_available() and not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count())


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh")


def group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    """All the ranks of a mesh, in its order."""
    if mesh.ndim > 1 and not mesh.mesh_dim_names:
        raise ValueError("mesh has two dimensions, so it must have mesh_dim_names")
    ranks = mesh.mesh.flatten().tolist()
    if ranks != sorted(ranks):
        raise ValueError(f"mesh holds the ranks {ranks}, but they must be in ascending order")
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def split_for_experts(mesh: DeviceMesh, ep: int, width: int) -> DeviceMesh:
    """Cuts the last dimension of `mesh` into data x expert x width. A dimension before it is named "replicate".

    Groups are made by the whole world, so every rank calls it, each with the mesh that it is in.
    """
    names = (*["replicate"] * (mesh.ndim - 1), "data", "expert", "width")
    parts = sorted({tuple(ranks) for ranks in gather(mesh.mesh.flatten().tolist()).values()})
    ranks = torch.tensor(parts, device="cpu").view(len(parts), *mesh.shape[:-1], -1, ep, width)
    if len(parts) == 1:
        return DeviceMesh(mesh.device_type, ranks[0], mesh_dim_names=names)
    return DeviceMesh(mesh.device_type, ranks, mesh_dim_names=("stage", *names))[names]
