"""The device meshes of a `Layout`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moe_mx.parallel.agreement import gather, host_group
from moe_mx.torch_internals import flattened

SET_DEVICE = "call torch.cuda.set_device with this rank's own GPU first, since NCCL's collectives run on that one"


def select_device(device_type: str) -> None:
    """As a DeviceMesh would, but before the first collective, which would otherwise run on GPU 0 on every rank."""
    if device_type != "cuda" or not torch.cuda.is_available():
        return
    if not torch.cuda.is_initialized():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count())
    if dist.get_backend() != "gloo":  # whose ranks may share a GPU
        gpu = torch.cuda.current_device()
        owners: dict[str, int] = {}
        for rank, uuid in gather(str(torch.cuda.get_device_properties(gpu).uuid), host_group("devices")).items():
            if owners.setdefault(uuid, rank) != rank:
                raise RuntimeError(f"ranks {owners[uuid]} and {rank} have the same current GPU: {SET_DEVICE}")


def check_current_gpu(module: object) -> None:
    """It raises on its own rank alone, as any collective would run on the wrong GPU."""
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    if (gpus := {p.device.index for p in parameters if p.is_cuda}) and torch.cuda.current_device() not in gpus:
        raise RuntimeError(
            f"module is on GPU {min(gpus)}, but the current one is {torch.cuda.current_device()}: {SET_DEVICE}"
        )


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
    return (mesh if mesh.ndim == 1 else flattened(mesh)).get_group()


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
