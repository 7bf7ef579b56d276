"""The oracle's own collectives, on a gloo group of its own, apart from those of the run."""

from __future__ import annotations

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from multirank.oracle.layouts import Tensors
from multirank.oracle.mismatch import NotChecked

T = TypeVar("T")


class Peers:
    """The ranks that hold the same layers as this one: all, or in a pipeline those of its stage."""

    def __init__(self, stages: tuple[int, ...] = ()) -> None:
        if not dist.is_initialized() and int(os.environ["WORLD_SIZE"]) > 1:
            raise NotChecked(
                "the run took a step without a process group, so each rank trains alone. "
                "Check a script that is written for torchrun, or check it on one rank"
            )
        self._world: int = dist.get_world_size() if dist.is_initialized() else 1
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.group = self._everyone = dist.new_group(backend="gloo") if self._world > 1 else None
        self.stages, self._stages = stages, self.gather_everywhere(stages)
        self.ranks = [rank for rank, theirs in enumerate(self._stages) if theirs == stages]
        self.count = len(self.ranks)
        for held in sorted(set(self._stages)) if self.count < self._world else ():
            ranks = [rank for rank, theirs in enumerate(self._stages) if theirs == held]
            group = dist.new_group(ranks, backend="gloo")
            self.group = group if held == stages else self.group

    @classmethod
    def alone(cls) -> Peers:
        peers = object.__new__(cls)
        vars(peers).update(_world=1, rank=0, group=None, _everyone=None, stages=(), count=1)
        return peers

    def gather(self, mine: T) -> list[T]:
        return _gathered(mine, self.count, self.group)

    def gather_everywhere(self, mine: T) -> list[T]:
        return _gathered(mine, self._world, self._everyone)

    def of_other_stages(self, mine: T) -> list[T]:
        """From one rank of each."""
        found = dict(zip(self._stages, self.gather_everywhere(mine), strict=True))
        return [theirs for stages, theirs in found.items() if stages != self.stages]

    def any(self, mine: bool) -> bool:
        return bool(self.add_up(torch.tensor([float(mine)], device="cpu")))

    def anywhere(self, mine: bool) -> bool:
        return any(self.gather_everywhere(mine)) if self.stages else self.any(mine)

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.group:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def mean(self, mine: Tensors) -> Tensors:
        return {name: total / self.count for name, total in self.add_all(mine).items()}

    def add_all(self, mine: Tensors) -> Tensors:
        """A tensor that a rank lacks counts as zero there."""
        shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in mine.items()}
        shapes = {name: kind for theirs in self.gather(shapes) for name, kind in theirs.items()}
        if not shapes:
            return {}
        parts = [
            mine[name].flatten()
            if name in mine
            else torch.zeros(shape.numel(), dtype=dtype, device="cpu")
            for name, (shape, dtype) in shapes.items()
        ]
        totals = self.add_up(torch.cat(parts)).split([len(part) for part in parts])
        return {n: t.view(shapes[n][0]) for n, t in zip(shapes, totals, strict=True)}


def _gathered(mine: T, count: int, group: Any) -> list[T]:
    everyones: list[Any] = [mine] * count
    if group:
        dist.all_gather_object(everyones, mine, group)
    return everyones
