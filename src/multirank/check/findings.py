"""Sorts all that was found into named findings, and words them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from multirank.base.errors import BadCall
from multirank.check.checked import Seen, some_of
from multirank.oracle import verdict
from multirank.oracle.gaps import Gap
from multirank.oracle.mismatch import Finding, Mismatch

NAMES = {
    "collectives": "collective",
    "wrapper": "wrapper",
    "uninitialised": "initial value",
    "wrapping": "wrapped value",
    "different-models": "model",
    "optimizer-parameters": "optimizer entry",
    "same-data": "input",
    "split-data": "",
    "pipeline": "",
    "output": "output",
    "unreduced": "",
    "zero-grad": "",
    "gradient": "gradient",
    "loss-scale": "",
    "collective-without-autograd": "",
    "mean-of-means": "weighting",
    "gradient-edits": "",
    "clipping": "clipped gradient",
    "reduction": "reduction",
    "overwritten": "value before the step",
    "skipped-step": "",
    "rates": "",
    "optimizer-state": "",
    "update": "update",
    "replicas": "replica",
    "schedule": "schedule",
    "same-order": "",
    "partial-checkpoint": "",
    **{f"resume-{part}": "" for part in ("weights", "optimizer", "schedule", "scaler")},
    **{f"resume-{part}": "" for part in ("random", "data", "steps")},
}
"""Each name for `--allow`, causes first, and the kind of gap that has that name by default."""
_BY_KIND = {kind: name for name, kind in NAMES.items() if kind}
# A finding is left out where one of these, no later than it, explains it.
_EFFECT_OF = {
    "output": {"split-data", "replicas"},
    "gradient": {"output", "split-data", "replicas"},
    "unreduced": {"output", "split-data", "replicas"},
    "update": {"rates", "optimizer-state"},
    "rates": {"skipped-step"},
    "optimizer-state": {"skipped-step"},
    "replicas": {
        *("unreduced", "gradient", "gradient-edits", "clipping", "update", "split-data"),
        *("skipped-step", "rates", "optimizer-state"),
    },
}


@dataclass
class Found:
    """All the gaps of one name, from the first step that has any."""

    name: str
    gaps: list[tuple[int, Gap]] = field(default_factory=list)

    @property
    def first(self) -> Gap:
        return self.gaps[0][1]

    @property
    def size(self) -> float:
        sizes = [gap.size for _, gap in self.gaps]
        return max(size if math.isfinite(size) else math.inf for size in sizes)


def validate(allowed: Collection[str]) -> None:
    for name in (word.partition(":")[0] for word in allowed):
        if name not in NAMES:
            raise BadCall(f"no finding is named {name!r}. The names are: {', '.join(NAMES)}")


def collect(seen: Sequence[Seen], allowed: Collection[str]) -> tuple[list[Found], list[str]]:
    """The findings, largest first, and the names of those that were allowed."""
    by_name: dict[str, list[tuple[int, Gap]]] = {}
    for rank, run in enumerate(seen):
        for gap in (gap for gap in (*run.gaps, *run.pooled()) if gap.is_beyond(run.precision)):
            by_name.setdefault(_name(gap), []).append((rank, gap))
    began = {name: min(_when(gap) for _, gap in gaps) for name, gaps in by_name.items()}
    found, waived = [], []
    for name, gaps in by_name.items():
        if any(began.get(cause, math.inf) <= began[name] for cause in _EFFECT_OF.get(name, ())):
            continue
        kept = [pair for pair in gaps if not _is_allowed(name, pair[1], allowed)]
        waived += [name] * (len(kept) < len(gaps))
        if kept:
            first = min(_when(gap) or math.inf for _, gap in kept)
            found.append(Found(name, [p for p in kept if (_when(p[1]) or math.inf) == first]))
    return sorted(found, key=lambda one: (-one.size, list(NAMES).index(one.name))), waived


def _name(gap: Gap) -> str:
    kind = "update" if "update" in gap.kind or gap.kind == "rounding" else gap.kind
    return gap.cause or _BY_KIND[kind.removesuffix(" scale")]


def _when(gap: Gap) -> float:
    """Replicas are compared before the first step, and after each."""
    return gap.step + (0.5 if gap.text else -0.5) * (gap.kind == "replica")


def _is_allowed(name: str, gap: Gap, allowed: Collection[str]) -> bool:
    narrowed = [word.partition(":")[2] for word in allowed if word.startswith(f"{name}:")]
    return name in allowed or any(f"{gap.name}.".startswith(f"{module}.") for module in narrowed)


def mismatch(found: Sequence[Found], seen: Sequence[Seen], after: Sequence[str]) -> Mismatch:
    blocks, findings = [], []
    for one in found:
        module = _module(one, seen)
        reason = one.first.reason or verdict.likely_reason(one.first, seen)
        blocks.append((_block(one, seen, module, reason), module, reason))
        findings += [
            Finding(g.step, g.kind, g.name, r, g.size, seen[r].tolerance(g), g.factor, g.problem)
            for r, g in one.gaps
        ]
    text = "\n\nAlso, ".join(block for block, _, _ in blocks)
    text = "\n\n".join([text, "\n".join(after)]) if after else text
    error = Mismatch(text, findings, len(seen), *blocks[0][1:])
    error.names = [one.name for one in found]
    return error


def _block(one: Found, seen: Sequence[Seen], module: str, reason: str) -> str:
    rank, first = one.gaps[0]
    if first.kind.startswith("gradient") and not first.text:  # a fault spreads to earlier layers
        first = [gap for r, gap in one.gaps if (r, gap.kind) == (rank, first.kind)][-1]
    traits = seen[rank].traits.get(module, "")
    others = [*dict.fromkeys(gap.name for _, gap in one.gaps if gap.name != first.name)]
    rows = {
        "Likely reason": reason,
        "First wrong module": module and f"`{module}`" + (f" ({traits})" if traits else ""),
        "Line": first.line,
        "The same goes for": "" if first.text else some_of(others),
        "If this is meant": f"--allow {one.name}",
    }
    headline = first.text or _sentence(first, rank, seen[rank].tolerance(first))
    lines = [f"step {first.step}: {headline}" if first.step else headline]
    return "\n".join(lines + [f"  {title}: {value}" for title, value in rows.items() if value])


def _module(one: Found, seen: Sequence[Seen]) -> str:
    rank, first = one.gaps[0]
    if first.kind == "output":
        return next((run.first_wrong for run in seen if run.first_wrong), "")
    if one.name in ("loss-scale", "zero-grad", "clipping"):
        return ""
    names = [gap.name for r, gap in one.gaps if (r, gap.kind) == (rank, first.kind)]
    module = names[-1 if first.kind.startswith("gradient") else 0].rpartition(".")[0]
    return module if module in seen[rank].traits else ""


def _sentence(gap: Gap, rank: int, allowed: float) -> str:
    name, kind = f"`{gap.name}`", gap.kind.removesuffix(" scale")
    if gap.problem == "missing":
        return f"{name} got no {kind} on rank {rank}. One process gives it one."
    if gap.problem == "unexpected":
        return f"{name} got a {kind} on rank {rank}. One process gives it none."
    if not math.isfinite(gap.size):
        return f"the {kind} of {name} is not finite on rank {rank}. On one process it is."
    if gap.kind == "replica":
        return f"{name} differs by {_percent(gap.size)} between ranks 0 and {rank}."
    if gap.kind == "reduction":
        return f"the gradient of {name} lost digits as the ranks were added up{gap.detail}."
    if gap.factor is not None and math.isclose(gap.size, abs(gap.factor - 1), rel_tol=0.1):
        return f"the {kind} of {name} on rank {rank} is {gap.factor:.3g} times that of one process."
    limit = f" Rounding explains {_percent(allowed)}." if allowed else ""
    return (
        f"the {kind} of {name} on rank {rank} differs from that of one process by "
        f"{_percent(gap.size)}.{limit}"
    )


def _percent(part: float) -> str:
    return f"{float(f'{100 * part:.3g}'):g}%"
