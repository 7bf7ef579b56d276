"""What a rank measured, as plain data.

Ranks only measure. The caller judges, so that the first mismatch is the same on every run.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from multirank.oracle import tolerances

_NARROW = 1.5


@dataclass(frozen=True)
class Gap:
    step: int
    kind: str
    name: str
    size: float
    detail: str = ""
    """For the reader, in brackets after the size."""
    factor: float | None = None
    problem: str = ""
    """As in a `Finding`."""
    allowed: float | None = None
    """Where the run's own noise or the tensor's dtype decides, and not the run's precision."""
    reason: str = ""
    """The likely cause, where the rank saw more than the numbers show."""
    cause: str = ""
    """The name of the finding that `check` files it under, if not the usual one for its kind."""
    text: str = ""
    """What happened, where that is not a tensor's distance from its reference."""
    line: str = ""
    """Of the user's script."""

    def tolerance(self, precision: str) -> float:
        return tolerances.usual(self.kind, precision) if self.allowed is None else self.allowed

    def is_beyond(self, precision: str) -> bool:
        return not self.size <= self.tolerance(precision)  # so that NaN is beyond

    def is_narrow_miss(self, precision: str) -> bool:
        """Beyond by so little that a flipped rounding could be the cause. It is still a miss."""
        is_noisy = self.kind == "gradient scale" and precision != "fp32"
        return is_noisy and self.tolerance(precision) < self.size <= _NARROW * self.tolerance(
            precision
        )


@dataclass
class Measured:
    """What one rank measured."""

    precision: str
    steps: int = 0
    gaps: list[Gap] = field(default_factory=list)
    switched_off: list[str] = field(default_factory=list)
    """Features that were asked for and were not at work."""

    @classmethod
    def of_draws(cls, draws: Sequence[Measured]) -> Measured:
        """The same steps on other tokens. Each factor is their mean, held to the same tolerance.

        A fault is in every draw and stays; noise is not. All other gaps count as they are.
        """
        first = draws[0]
        scales: dict[tuple[int, str], list[Gap]] = {}
        gaps = []
        for gap in (gap for draw in draws for gap in draw.gaps):
            if gap.kind == "gradient scale":
                scales.setdefault((gap.step, gap.name), []).append(gap)
            else:
                gaps.append(gap)
        for same in scales.values():
            # A draw has no such gap if that gradient matched at once.
            off = sum((gap.factor or 0) - 1 for gap in same) / len(draws)
            detail = f" (it is {1 + off:.2f} times the reference, over {len(draws)} sets of tokens)"
            allowed = statistics.fmean(map(first.tolerance, same))
            gaps.append(
                dataclasses.replace(
                    same[0], size=abs(off), detail=detail, factor=1 + off, allowed=allowed
                )
            )
        switched_off = list(dict.fromkeys(off for draw in draws for off in draw.switched_off))
        return cls(first.precision, first.steps, gaps, switched_off)

    def tolerance(self, gap: Gap) -> float:
        return gap.tolerance(self.precision)

    def worst(self) -> dict[str, float]:
        sizes = {gap.kind: 0.0 for gap in self.gaps}
        for gap in self.gaps:
            sizes[gap.kind] = max(sizes[gap.kind], gap.size)
        return sizes

    def nearest(self) -> dict[str, Gap]:
        """Of each kind, the gap that takes up most of its tolerance."""

        def share(gap: Gap) -> float:
            if gap.is_beyond(self.precision) and not (gap.size < math.inf and self.tolerance(gap)):
                return math.inf
            return gap.size and gap.size / self.tolerance(gap)

        return {gap.kind: gap for gap in sorted(self.gaps, key=share)}

    def pooled(self) -> list[Gap]:
        """Each gradient's factor over all steps: noise averages out, and a wrong factor stays."""
        scales: dict[str, list[Gap]] = {}
        for gap in self.gaps:
            if gap.kind == "gradient scale":
                scales.setdefault(gap.name, []).append(gap)
        return [self._mean(gaps) for gaps in scales.values() if len(gaps) == self.steps > 1]

    def _mean(self, gaps: list[Gap]) -> Gap:
        factor = statistics.fmean(gap.factor or 0 for gap in gaps)
        allowed = math.hypot(*map(self.tolerance, gaps)) / len(gaps)
        return dataclasses.replace(
            gaps[-1],
            size=abs(factor - 1),
            detail=f" (it is {factor:.2f} times the reference, over {len(gaps)} steps)",
            factor=factor,
            allowed=max(allowed, tolerances.usual("gradient scale", self.precision)),
        )

    def hidden(self) -> list[str]:
        """The gradients in which noise could hide the smallest fault."""
        finest: dict[str, float] = {}
        for gap in (*self.gaps, *self.pooled()):
            if gap.kind in ("gradient", "gradient scale"):
                finest[gap.name] = min(finest.get(gap.name, 1), self.tolerance(gap))
        return [name for name, allowed in finest.items() if allowed > tolerances.COARSEST]
