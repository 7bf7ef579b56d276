"""From the gaps of every rank to one `Mismatch`: where it begins, and what likely caused it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from multirank.oracle.gaps import Gap, Measured
from multirank.oracle.mismatch import Finding, Mismatch
from multirank.oracle.tolerances import TOLERANCES

_REASONS = {
    "resumed value": "the checkpoint did not bring back all that was saved",
    "wrapped value": "wrapping the model changed its weights",
    "replica": "ranks that should hold the same weights do not: started from different seeds, "
    "or updated differently?",
    "loss": "the forward pass or the loss computes something else than on one process",
    "output": "the forward pass computes something else than on one process: a wrong parallel "
    "plan, or stale weights?",
    "clipped gradient": "clipping did not use the norm of the whole gradient: a norm of one "
    "rank's shard, or gradients that were still scaled?",
    "value before the step": "something wrote to the weights between the forward pass and the step",
    "rounding": "stochastic rounding is biased, or is off",
    "reduction": "gradients were added across ranks in a narrower type than was asked for",
}


def judge(runs: Sequence[Measured]) -> None:
    """Raises `Mismatch` for the first step in which any rank is beyond a tolerance."""
    __tracebackhide__ = True
    beyond = [
        (rank, gap)
        for rank, run in enumerate(runs)
        for gap in (*run.gaps, *run.pooled())
        if gap.is_beyond(run.precision)
    ]
    if beyond:
        step = min(gap.step for _, gap in beyond)
        beyond = [pair for pair in beyond if pair[1].step == step]
        beyond.sort(key=lambda pair: list(TOLERANCES).index(pair[1].kind))
        raise _mismatch(beyond, runs)
    for rank, run in enumerate(runs):
        if run.switched_off:
            text = f"a feature was off on rank {rank}: {'; '.join(run.switched_off)}"
            findings = [Finding(run.steps, "feature", x, rank, 1, 0) for x in run.switched_off]
            raise Mismatch(text, findings, len(runs))


def _mismatch(beyond: list[tuple[int, Gap]], runs: Sequence[Measured]) -> Mismatch:
    findings = [
        Finding(g.step, g.kind, g.name, rank, g.size, runs[rank].tolerance(g), g.factor, g.problem)
        for rank, g in beyond
    ]
    rank, first = beyond[0]
    alike = {gap.name for _, gap in beyond if gap.kind == first.kind}
    compared = [g.name for g in runs[rank].gaps if (g.step, g.kind) == (first.step, first.kind)]
    module = _nearest_module(first, [name for name in compared if name in alike], compared)
    reason = first.reason or likely_reason(first, runs)
    lines = [
        f"step {first.step}: the {first.kind} of {first.name} is off by {first.size:.3g} on rank "
        f"{rank}, where {findings[0].allowed:.2g} is allowed{first.detail}; "
        f"{len(alike)} off in this step",
        f"Likely reason: {reason}",
        f"Nearest module: {module or 'the model as a whole'}",
        "All that is off in this step:",
        *_listed(beyond),
    ]
    return Mismatch("\n".join(lines), findings, len(runs), module, reason)


def _nearest_module(first: Gap, off: list[str], compared: list[str]) -> str:
    """A fault in backward spreads to the layers before it, so the last that is off is nearest."""
    if len(off) == len(compared) > 1 or first.kind in ("input", "loss", "output", "weighting"):
        return ""
    name = off[-1] if first.kind.startswith("gradient") else off[0]
    return name.rpartition(" ")[2].rpartition(".")[0]


def _listed(beyond: list[tuple[int, Gap]]) -> list[str]:
    """A line for each tensor and kind. A wrong scale is left out where the whole is off too."""
    ranks: dict[tuple[str, str], list[tuple[int, Gap]]] = {}
    for rank, gap in beyond:
        if gap.kind == (whole := gap.kind.removesuffix(" scale")) or (whole, gap.name) not in ranks:
            ranks.setdefault((gap.kind, gap.name), []).append((rank, gap))
    return [
        f"  {kind} of {name}: by {pairs[0][1].size:.3g}{pairs[0][1].detail}, "
        f"on rank {', '.join(dict.fromkeys(str(rank) for rank, _ in pairs))}"
        for (kind, name), pairs in ranks.items()
    ]


def likely_reason(first: Gap, runs: Sequence[Measured]) -> str:
    if first.kind in _REASONS:
        return _REASONS[first.kind]
    if first.problem == "missing":
        return "it got no gradient: cut off from backward, frozen, or cleared before the step?"
    if first.problem == "unexpected":
        return "it got a gradient that one process would not give it: thawed, or left over?"
    if not math.isfinite(first.size):
        return "it holds NaN or infinity, and the reference does not"
    if "update" in first.kind:
        if first.factor == 0:
            return "the optimizer left it as it was"
        return "the optimizer's settings or state differ from those of one process"
    return _reason_for_gradient(first, runs)


def _reason_for_gradient(first: Gap, runs: Sequence[Measured]) -> str:
    ranks, factor, same = len(runs), first.factor or 0.0, (first.step, first.kind, first.name)
    factors = [g.factor or 0 for run in runs for g in run.gaps if (g.step, g.kind, g.name) == same]
    if not math.isclose(min(factors), max(factors), rel_tol=1e-6):
        return "it differs from rank to rank: never reduced across them?"
    if not math.isclose(first.size, abs(factor - 1), rel_tol=0.1):
        return "backward computes something else than on one process, at or after this module"
    for count in (count for count in range(2, ranks + 1) if ranks % count == 0):
        if math.isclose(factor, count, rel_tol=0.03):
            times = "twice" if count == 2 else f"{count} times"
            return f"{times} the reference on {ranks} ranks: summed, not averaged?"
        if math.isclose(factor, 1 / count, rel_tol=0.03):
            return f"1/{count} of the reference on {ranks} ranks: averaged twice?"
    return f"it points the right way and is {factor:.3g} times the reference: scaled by mistake?"
