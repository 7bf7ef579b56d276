"""Plain tensors and DTensors, which tensor parallelism and FSDP2 are made of."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from multirank.oracle.layouts.pieces import Held, Piece, Place


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def local(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """A plain copy of this rank's part; of the part that matches `like`, if that is given."""
    with torch.no_grad():
        if is_dtensor(tensor):
            if like is not None and tensor.placements != like.placements:
                tensor = tensor.redistribute(like.device_mesh, like.placements)
            tensor = tensor._local_tensor
        tensor = _plain(tensor)
        if hasattr(tensor, "__tensor_flatten__"):  # such as quantized state, which has no clone
            names, context = tensor.__tensor_flatten__()
            parts = {name: copy.deepcopy(getattr(tensor, name)) for name in names}
            return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        return tensor.to_dense() if tensor.is_sparse else tensor.detach().clone()


def piece(tensor: torch.Tensor) -> Piece:
    if not is_dtensor(tensor):
        return Piece(local(tensor))
    mesh, placements = tensor.device_mesh, tensor.placements
    gather = functools.partial(_gather, type(tensor), mesh, placements, tensor.shape)
    pairs = zip(mesh.get_coordinate(), placements, strict=True)
    return Piece(local(tensor), gather, tuple(at for at, how in pairs if not how.is_replicate()))


def hold(parameter: nn.Parameter, places: list[Place], data_dimensions: int = 0) -> Held:
    """The mesh's first `data_dimensions` are data parallel, and the others tensor parallel."""
    peers: tuple[int, ...] = ()
    if is_dtensor(parameter) and (mesh := parameter.device_mesh).ndim > data_dimensions:
        peers = _peers(mesh, data_dimensions)
    return Held(
        parameter,
        places,
        weight=lambda: piece(parameter),
        gradient=lambda: None if parameter.grad is None else piece(parameter.grad),
        zeros=lambda: piece(torch.zeros_like(parameter)),
        elements=parameter.numel(),
        device=parameter.device,
        computed=parameter.dtype,
        reduced=parameter.dtype,
        trainable=parameter.requires_grad,
        tensor_peers=peers,
    )


@functools.cache
def _peers(mesh: Any, data_dimensions: int) -> tuple[int, ...]:
    return tuple(mesh.mesh[tuple(mesh.get_coordinate()[:data_dimensions])].flatten().tolist())


@torch.no_grad()
def _gather(kind: Any, mesh: Any, placements: Any, shape: torch.Size, part: torch.Tensor) -> Any:
    packed = getattr(placements[0], "split_factor", 1) if mesh.ndim == 1 else 1
    if packed > 1 and shape[placements[0].dim] % (packed * mesh.size()) == 0:
        return _gather_packed(kind, mesh, placements[0].dim, packed, shape, part)
    stride = torch.empty(shape, device="meta").stride()
    tensor = kind.from_local(
        part.contiguous(), mesh, placements, run_check=False, shape=shape, stride=stride
    )
    if "async_op" not in inspect.signature(kind.redistribute).parameters:
        return functools.partial(_plain, tensor.full_tensor())
    everywhere = [sys.modules[kind.__module__].Replicate()] * mesh.ndim
    return functools.partial(
        _plain, tensor.redistribute(mesh, everywhere, async_op=True).to_local()
    )


def _gather_packed(
    kind: Any, mesh: Any, dim: int, packed: int, shape: torch.Size, part: torch.Tensor
) -> Any:
    """Each rank has a slice of each of several fused weights, which torch 2.11 cannot join."""
    by_rank = _gather(kind, mesh, [sys.modules[kind.__module__].Shard(dim)], shape, part)
    slices = mesh.size(), packed, -1
    return lambda: by_rank().unflatten(dim, slices).transpose(dim, dim + 1).reshape(shape)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Unwraps a pending collective, and the weight of a layer that gathers in float8."""
    if hasattr(tensor, "trigger_wait"):
        tensor.trigger_wait()
        return tensor.elem
    return getattr(tensor, "_tensor", tensor)
