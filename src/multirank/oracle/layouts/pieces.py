"""A parameter as a wrapper holds it, and this rank's piece of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

Tensors = dict[str, torch.Tensor]
Place = tuple[nn.Module, str]
"""A module, and the name under which it has a parameter."""


@dataclass
class Piece:
    """A copy of this rank's part of a tensor. Taking it needs no collective."""

    local: torch.Tensor
    gather: Callable[[torch.Tensor], Callable[[], torch.Tensor]] | None = None
    """Starts to gather the whole, and returns a function that waits for it."""
    position: tuple[int, ...] = ()
    """Ranks with the same position must hold the same numbers."""
    gathered: torch.Tensor | None = None

    @property
    def whole(self) -> torch.Tensor:
        """On the CPU. All ranks that share the tensor must ask together."""
        # No cached_property: before Python 3.12 it has one lock, and ranks may be threads.
        if self.gathered is None:
            self.gathered = (self.gather(self.local)() if self.gather else self.local).cpu()
        return self.gathered


def wholes(pieces: Mapping[str, Piece]) -> Tensors:
    """The `whole` of each, with all the collectives under way at once."""
    wanted = [piece for piece in pieces.values() if piece.gathered is None]
    for piece, wait in [(piece, piece.gather(piece.local)) for piece in wanted if piece.gather]:
        piece.gathered = wait().cpu()
    return {name: piece.whole for name, piece in pieces.items()}


@dataclass
class Held:
    """One parameter of the unwrapped model."""

    parameter: nn.Parameter
    """What an optimizer would hold for it. FSDP1 has one for many."""
    places: list[Place]
    weight: Callable[[], Piece]
    gradient: Callable[[], Piece | None]
    zeros: Callable[[], Piece]
    """For a rank that has no gradient, where others have."""
    elements: int
    device: torch.device
    computed: torch.dtype
    reduced: torch.dtype
    """The dtype in which its gradients are to be added across ranks."""
    trainable: bool
    tensor_peers: tuple[int, ...] = ()
    """The ranks that split it by tensor parallelism, this one among them."""
    aliases: list[torch.Tensor] = field(default_factory=list)
    """Other tensors that stand for it in a graph."""
    name: str = ""
    offset: int = 0
    """Where its piece begins, in a parameter that holds many."""

    @property
    def is_experts(self) -> bool:
        """Stacked experts, of which each of `tensor_peers` has some."""
        is_split = self.parameter.dim() == 3 and len(self.tensor_peers) > 1
        return is_split and self.parameter.placements[-1].is_shard(0)


@dataclass(frozen=True)
class Casts:
    """What mixed precision does at the edges of a module."""

    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None
    buffers: torch.dtype | None = None

    def apply(self, module: nn.Module) -> None:
        if self.inputs:
            module.register_forward_pre_hook(
                lambda _, *both: _cast(both, self.inputs), prepend=True, with_kwargs=True
            )
        if self.outputs:
            module.register_forward_hook(lambda _, __, output: _cast(output, self.outputs))
        if self.buffers:
            for part in module.modules():
                part._buffers.update(_cast(dict(part._buffers), self.buffers))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, value)
