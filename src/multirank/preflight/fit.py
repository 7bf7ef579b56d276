"""Will it fit? Holds each rank's peak against its GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from multirank.base.errors import BadInput

NEAR = 0.15
"""A peak within this share of the GPU's memory may fall on either side of it."""
PARTS = ("weights", "gradients", "optimizer state", "activations")


@dataclass(frozen=True)
class Load:
    batch: int
    length: int
    gpu_memory: float | None = None


@dataclass(frozen=True)
class Peak:
    ranks: str
    """Which ranks have it, in words."""
    parts: dict[str, float]
    """The GiB that each of `PARTS` takes at that moment."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size:.1f}" for name, size in self.parts.items())
        return f"{self.total:.1f} GiB at the peak on {self.ranks}: {parts}"

    def as_data(self) -> dict[str, Any]:
        sizes = {"peak": self.total} | self.parts
        return {"ranks": self.ranks} | {k.replace(" ", "_"): round(v, 3) for k, v in sizes.items()}


def load(batch: int | None, length: int | None, gpu_memory: float | None) -> Load | None:
    """None if memory was not asked about. Raises BadInput, with the cause."""
    given = {"batch": batch, "length": length, "gpu-memory": gpu_memory}
    for option, value in given.items():
        if value is not None and not 0 < value < math.inf:
            raise BadInput(f"--{option} must be more than 0, not {value:g}")
    if batch and length:
        return Load(batch, length, gpu_memory)
    if any(given.values()):
        raise BadInput("memory depends on both --batch and --length: give the two")
    return None


def judge(peaks: Sequence[Peak], limit: float, may_need_less: str = "") -> tuple[bool | None, str]:
    """Whether the largest fits, and that in words. None if doubtful activations decide it."""
    most = max(peak.total for peak in peaks)
    least = max(peak.total - peak.parts.get("activations", 0) for peak in peaks)
    fits = most <= limit
    words = f"{most:.1f} GiB {'fits' if fits else 'does not fit'} in {limit:g} GiB"
    if abs(most - limit) <= NEAR * limit:
        words += ", but it is near the limit, so the estimate cannot be sure"
    if may_need_less and least <= limit < most:
        return None, f"{words}. The job may need less, as {may_need_less}"
    return fits, words
