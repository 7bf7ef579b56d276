"""A recipe's own noise: how far each tensor moves when the weights are nudged by a rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch

from multirank.oracle import tolerances
from multirank.oracle.compare import Moved
from multirank.oracle.gaps import Gap
from multirank.oracle.layouts import Tensors

Nudge = Callable[[Tensors], Tensors]
_MOST_REPLAYS = 4


class Noise:
    """Most runs match their reference almost bit for bit, so noise is measured only on need."""

    def __init__(self) -> None:
        self._measured: dict[str, Moved] = {}

    def settle(
        self,
        precision: str,
        expected: Tensors,
        replay: Callable[[Nudge], Tensors],
        judge: Callable[[dict[str, Moved]], Iterable[Gap]],
        on_any_rank: Callable[[bool], bool] = bool,
    ) -> list[Gap]:
        """Judges by the noise known so far, and measures it afresh before anything is failed."""
        gaps = list(judge(self._measured))
        for number in range(_MOST_REPLAYS):
            if not on_any_rank(any(gap.is_beyond(precision) for gap in gaps)):
                break
            if number == 0:
                self._measured = {}
            # In opposite pairs: what sits on the edge of a ReLU or a router flips in one of two.
            size = tolerances.NUDGE[precision] * (-1) ** number
            for name, value in replay(functools.partial(_nudged, size, number // 2)).items():
                if name in expected:
                    moved = Moved.between(value, expected[name])
                    self._measured[name] = self._measured.get(name, moved) | moved
            gaps = list(judge(self._measured))
        return gaps


def _nudged(size: float, seed: int, weights: Tensors) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: weight * (1 + size * torch.randn(weight.shape, generator=generator, device="cpu"))
        if weight.is_floating_point()
        else weight
        for name, weight in weights.items()
    }
