"""What a script does to its gradients between backward and the step: unscaling and clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from multirank.check.peers import Peers
from multirank.oracle import compare, reference
from multirank.oracle.layouts import Held, Piece, Tensors


@dataclass
class Clip:
    names: set[str]
    limit: float
    order: float | None
    """Of the norm; None where each element is clipped alone."""
    norm: object = None
    """Calls that are given the same norm clip their parameters as one."""


@dataclass
class Gradients:
    """This rank's pieces at one moment."""

    pieces: dict[str, Piece | None]
    still_scaled: set[str]


@dataclass
class Edits:
    scale: float = 1.0
    """Of the loss, by a GradScaler."""
    unscaled: set[str] = field(default_factory=set)
    clips: list[Clip] = field(default_factory=list)
    unclipped: Gradients | None = None

    def read(self, held: Iterable[Held]) -> Gradients:
        pieces = {one.name: one.gradient() for one in held}
        return Gradients(pieces, pieces.keys() - self.unscaled)

    def add_clip(self, clip: Clip, everything: Iterable[Held]) -> None:
        self.unclipped = self.unclipped or self.read(everything)
        if self.clips and clip.norm is not None and self.clips[-1].norm is clip.norm:
            self.clips[-1].names |= clip.names
        else:
            self.clips.append(clip)

    def clipped(self, gradients: Tensors, peers: Peers) -> Tensors:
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


def limit_of_own_clipping(found: Tensors, expected: Tensors, precision: float) -> float | None:
    """A script that clips by hand leaves a total norm that is a round number, and too small."""
    if found.keys() != expected.keys() or all(
        compare.distance(found[name], expected[name]) <= precision for name in found
    ):
        return None
    norm = reference.total_norm(found)
    if not 0 < norm < reference.total_norm(expected) * (1 - precision) < math.inf:
        return None
    unit = 10 ** math.floor(math.log10(norm))
    limits = (digit * unit for digit in (*range(1, 11), 1.5, 2.5))
    return next((limit for limit in limits if math.isclose(norm, limit, rel_tol=precision)), None)
