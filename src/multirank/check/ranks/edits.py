"""A step's gradients at each moment between backward and the optimizer."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from multirank.check.ranks.peers import Peers
from multirank.oracle import reference
from multirank.oracle.layouts import Held, Piece, Tensors


@dataclass
class Clip:
    names: set[str]
    limit: float
    order: float | None
    """Of the norm; None where each element is clipped alone."""
    norm: object = None
    """Calls that are given the same norm clip their parameters as one."""
    line: str = ""


@dataclass
class Gradients:
    """This rank's pieces at one moment."""

    pieces: dict[str, Piece | None]
    still_scaled: set[str]

    def equals(self, other: Gradients, names: Collection[str]) -> bool:
        return all(is_same(self.pieces.get(name), other.pieces.get(name)) for name in names)


def is_same(one: Piece | None, other: Piece | None) -> bool:
    return torch.equal(one.local, other.local) if one and other else one is other


@dataclass
class Edits:
    scale: float = 1.0
    """Of the loss, by a GradScaler."""
    unscaled: set[str] = field(default_factory=set)
    clips: list[Clip] = field(default_factory=list)
    left: Gradients | None = None
    """From before the first backward pass."""
    raw: Gradients | None = None
    """After the last."""
    unclipped: Gradients | None = None
    clipped: Gradients | None = None
    """These two are from around torch's own clipping."""
    lines: list[str] = field(default_factory=list)
    """Of the script, that have changed gradients since backward."""
    random_state: torch.Tensor | None = None
    overwritten: dict[str, float] = field(default_factory=dict)
    """How far each weight has moved from the first forward pass to the end of backward."""

    def read(self, held: Iterable[Held]) -> Gradients:
        pieces = {one.name: one.gradient() for one in held}
        return Gradients(pieces, pieces.keys() - self.unscaled)

    def add_clip(self, clip: Clip, everything: Iterable[Held]) -> None:
        self.unclipped = self.unclipped or self.read(everything)
        if self.clips and clip.norm is not None and self.clips[-1].norm is clip.norm:
            self.clips[-1].names |= clip.names
        else:
            self.clips.append(clip)

    def clipped_as_one(self, gradients: Tensors, peers: Peers) -> Tensors:
        """In a pipeline, the norm is that of all stages."""
        orders = {clip.order for clip in self.clips if clip.order is not None}
        norms = {order: reference.total_norm(gradients, order) for order in orders}
        others = peers.of_other_stages(norms) if peers.stages else []
        for clip in self.clips:
            chosen = {name: value for name, value in gradients.items() if name in clip.names}
            if clip.order is None:
                chosen = {name: g.clamp(-clip.limit, clip.limit) for name, g in chosen.items()}
            else:
                rest = torch.tensor(
                    [theirs.get(clip.order, 0.0) for theirs in others], device="cpu"
                )
                chosen = reference.clipped(chosen | {"": rest}, clip.limit, clip.order)
                del chosen[""]
            gradients = gradients | chosen
        return gradients
