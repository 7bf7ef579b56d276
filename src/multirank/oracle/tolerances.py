"""How far a run may be from its reference. docs/oracle.md says how each figure was measured.

A tolerance is changed by measuring again, never to get a pass.
"""

from __future__ import annotations

PRECISIONS = ("fp32", "bf16", "float8")
"""The columns below: the narrowest type that a run computes in. fp16 counts as bf16."""

# In the order in which a step produces them, so that a cause is named before its effects.
TOLERANCES: dict[str, tuple[float, float, float]] = {
    "resumed value": (0, 0, 0),
    "wrapped value": (0, 0, 0),
    "replica": (0, 0, 0),
    "optimizer entry": (0, 0, 0),
    "input": (0, 0, 0),
    "loss": (1e-5, 2e-3, 1e-2),
    "output": (1e-4, 0.06, 0.24),
    "gradient": (1e-4, 0.06, 0.24),
    "gradient scale": (1e-4, 0.02, 0.03),
    "clipped gradient": (1e-4, 0.02, 0.02),
    "weighting": (1e-3, 1e-3, 1e-3),
    "value before the step": (0, 0, 0),
    "update": (1e-3, 0.05, 0.05),
    "update scale": (1e-3, 0.02, 0.02),
    "low-bit update": (0.05, 0.05, 0.05),
    "low-bit update scale": (5e-3, 5e-3, 5e-3),
    "orthogonal update": (0.25, 0.25, 0.25),
    "orthogonal update scale": (0.03, 0.03, 0.03),
    "rounding": (6, 6, 6),
    "reduction": (0, 0, 0),
}

FLOOR = {"fp32": 1e-5, "bf16": 2.0**-7, "float8": 2.0**-7}
"""What adding the same gradients in another order can cost. Beyond it, noise is measured."""

NUDGE = {"fp32": 2.0**-19, "bf16": 2.0**-8, "float8": 2.0**-8}
"""The part by which weights are moved to measure noise: one rounding of bf16, or 32 of fp32,
which is enough to flip each ReLU that another order of summation can flip."""

SMALLEST_FAULT = 0.05
"""A tensor in which noise could hide a factor this far from 1 is listed as not compared."""
COARSEST = 0.8 * SMALLEST_FAULT
"""The widest tolerance that still shows that fault when noise happens to work against it."""


def usual(kind: str, precision: str) -> float:
    return TOLERANCES[kind][PRECISIONS.index(precision)]


def from_noise(kind: str, precision: str, measured: float, elements: int, size: float) -> float:
    """The tolerance for a tensor that a nudge moved by `measured`, and that is off by `size`.

    Noise has long tails, as when one rounding moves a float8 scale, so there is much room below the
    usual tolerance. Beyond it there is less, or noise would excuse real faults. Few elements give a
    rough measure, and get more.
    """
    rough, ceiling = 32 / max(elements, 1), usual(kind, precision)
    allowed = min(max(FLOOR[precision], (12 + rough) * measured), ceiling)
    return allowed if size <= ceiling else max(allowed, (4 + rough) * measured)


def for_scale(precision: str, error: float, rest: float, as_factor: float, elements: int) -> float:
    """The tolerance for a factor with this standard error, where `rest` is off in other ways.

    A part of `rest` is for noise that all elements have in common, such as a float8 scale.
    `as_factor` is the share that was measured, for a tensor in which it is more.
    """
    spread = (5 + 40 / (elements - 1)) * error + rest / (10 if elements >= 4096 else 6)
    return max(usual("gradient scale", precision), spread, 3 * as_factor * rest)
