"""What a check that passed has compared, and what it has not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from multirank.check.scale import Weighed
from multirank.oracle import tolerances
from multirank.oracle.gaps import Measured

_MOST_NAMES = 6


@dataclass
class Seen(Measured):
    """What one rank measured and saw of a run that it watched."""

    wrappers: set[str] = field(default_factory=set)
    features: set[str] = field(default_factory=set)
    standins: set[str] = field(default_factory=set)
    not_compared: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    """The kinds on which its models computed, whatever the machine has."""
    data_ranks: list[int] = field(default_factory=list)
    """Those with the same layers as this one that must each have data of their own."""
    weighed: list[Weighed] = field(default_factory=list)
    traits: dict[str, str] = field(default_factory=dict)
    """For each module, whether it is compiled, in float8 or split."""
    first_wrong: str = ""
    """The first module whose output is off."""
    optimizer_line: str = ""
    asked_for: set[str] = field(default_factory=set)
    """The wrappers that its launcher or its libraries were told to use."""


@dataclass(frozen=True)
class Comparison:
    kind: str
    tensors: int
    gap: float
    """The gap that came nearest to its tolerance, over all steps and ranks."""
    allowed: float


@dataclass(frozen=True)
class Checked:
    """The run matched one process in all that was compared."""

    steps: int
    ranks: int
    device: str
    wrappers: list[str]
    """Those that were really there: DDP, FSDP1, FSDP2, HSDP, TP."""
    features: list[str]
    compared: list[Comparison]
    not_compared: list[str]
    hidden: list[str]
    """The gradients that noise made too rough to compare. `not_compared` names the first few."""
    standins: list[str]
    notes: list[str]
    watched: int = 0
    """The last step that was watched. After `steps`, ranks are only held to each other."""
    files: str = ""
    """The folder with what the script wrote, if it wrote anything."""

    @classmethod
    def of(cls, seen: Sequence[Seen]) -> Checked:
        def joined(sets: Iterable[Iterable[str]]) -> list[str]:
            return sorted(set().union(*sets))

        hidden = joined(rank.hidden() for rank in seen)
        not_compared = joined(rank.not_compared for rank in seen)
        if hidden:
            fault = f"{tolerances.SMALLEST_FAULT:.0%}"
            not_compared.append(f"gradients whose noise could hide {fault}: {some_of(hidden)}")
        return cls(
            steps=min(rank.steps for rank in seen),
            ranks=len(seen),
            device=" and ".join(joined(rank.devices for rank in seen)),
            wrappers=joined(rank.wrappers for rank in seen),
            features=joined(rank.features for rank in seen),
            compared=list(_comparisons(seen, hidden)),
            not_compared=not_compared,
            hidden=hidden,
            standins=joined(rank.standins for rank in seen),
            notes=joined(rank.notes for rank in seen),
        )

    def __str__(self) -> str:
        steps, ranks = _counted(self.steps, "step"), _counted(self.ranks, f"{self.device} rank")
        rows = [
            f"{c.kind:22} {c.tensors:4}  off by {c.gap:.2g}, where {c.allowed:.2g} is allowed"
            for c in self.compared
        ]
        lines = [
            f"match: {steps} on {ranks} trained as one process would",
            *([f"The ranks agreed up to step {self.watched}"] * (self.watched > self.steps)),
            f"Wrappers seen: {', '.join(self.wrappers) or 'none'}",
            f"Features seen: {', '.join(self.features)}",
            *([f"Stand-ins: {', '.join(self.standins)}"] if self.standins else []),
        ]
        sections = {"Compared": rows, "Not compared": self.not_compared, "Notes": self.notes}
        for title, items in sections.items():
            lines += [f"{title}:", *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines + [files_note(self.files)] * bool(self.files))


def files_note(folder: str) -> str:
    return f"Your files are unchanged. What the script wrote is in {folder}"


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _comparisons(seen: Sequence[Seen], hidden: list[str]) -> Iterable[Comparison]:
    kinds = [*tolerances.TOLERANCES, *(gap.kind for rank in seen for gap in rank.gaps)]
    for kind in dict.fromkeys(kinds):
        rows = [
            (gap.size, rank.tolerance(gap), gap.name)
            for rank in seen
            for gap in rank.gaps
            if gap.kind == kind and not gap.is_beyond(rank.precision)  # or it was allowed
            if not (kind.startswith("gradient") and gap.name in hidden)
        ]
        if rows:
            size, allowed, _ = max(rows, key=lambda row: row[0] / (row[1] or 1))
            yield Comparison(kind, len({name for *_, name in rows}), size, allowed)
