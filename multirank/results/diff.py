"""What changed from one run to another, and whether any of it is worse."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from multirank.results.record import Record, Run

MISSING = "missing"


@dataclass(frozen=True)
class Change:
    test: str
    old: Record | None
    new: Record | None

    @property
    def verdicts(self) -> str:
        return " -> ".join(_label(record) for record in (self.old, self.new))

    @property
    def cause(self) -> str:
        if self.new is None:
            return ""
        if self.new.verdict in ("fixed", "known"):
            return ", ".join(sorted(_bugs(self.new)))
        if _left_the_gpu(self.old, self.new):
            return "it ran on cuda, and now runs on cpu"
        return self.new.skip_reason or self.new.signature


@dataclass
class Diff:
    versions: list[str]
    problems: list[str]
    """What is worse about the new run as a whole."""
    worse: list[Change] = field(default_factory=list)
    better: list[Change] = field(default_factory=list)
    other: list[Change] = field(default_factory=list)
    still_failing: int = 0

    @property
    def is_worse(self) -> bool:
        return bool(self.problems or self.worse)


def compare(old: Run, new: Run) -> Diff:
    diff = Diff(_versions(old, new), [])
    if not new.complete:
        diff.problems.append("the new run is incomplete: it was interrupted or killed")
    if all(record.verdict == "skipped" for record in new.records.values()):
        diff.problems.append("the new run ran no test")
    for test in sorted(old.records.keys() | new.records.keys()):
        change = Change(test, old.records.get(test), new.records.get(test))
        if direction := _direction(change.old, change.new):
            getattr(diff, direction).append(change)
        elif change.new and change.new.has_failed:
            diff.still_failing += 1
    return diff


def grouped(changes: list[Change]) -> list[list[Change]]:
    """Changes of one kind and one signature together, largest group first."""
    groups = defaultdict(list)
    for change in changes:
        groups[change.verdicts, gist(change.cause)].append(change)
    return sorted(groups.values(), key=len, reverse=True)


def gist(signature: str) -> str:
    """A signature without the sizes, addresses and ranks that differ from case to case."""
    return re.sub(r"0x[0-9a-f]+|(?<![#\d])\d+(\.\d+)?(e-?\d+)?", "N", signature)


def _direction(old: Record | None, new: Record | None) -> str | None:
    if new is None or new.verdict == "skipped":
        if old is not None and old.verdict != "skipped":
            return "worse"
        return None if old and new else "other"
    if old is None or old.verdict == "skipped":
        return "worse" if _standing(new) == 2 else "other"
    if _standing(new) > _standing(old) or _left_the_gpu(old, new):
        return "worse"
    if _standing(new) < _standing(old):
        return "better"
    if _standing(new) == 2 and gist(new.signature) != gist(old.signature):
        return "worse"  # the failure that was accepted is not this one
    return None if (old.verdict, _bugs(old)) == (new.verdict, _bugs(new)) else "other"


def _standing(record: Record) -> int:
    """0 if the recipe works, 1 if it meets a known bug, 2 if it fails any other way."""
    if record.verdict in ("passed", "unconfirmed", "fixed"):
        return 0
    return 1 if record.verdict == "known" else 2


def _left_the_gpu(old: Record | None, new: Record) -> bool:
    return old is not None and (old.device, new.device) == ("cuda", "cpu") and not new.signature


def _bugs(record: Record) -> set[str]:
    return {bug.id for bug in record.bugs if bug.verdict == record.verdict != "passed"}


def _label(record: Record | None) -> str:
    return MISSING if record is None else record.verdict


def _versions(old: Run, new: Run) -> list[str]:
    before, after = (
        run.setting.versions | {"torch commit": run.setting.torch_commit} for run in (old, new)
    )
    return [
        f"{name} {before.get(name) or 'none'} -> {after.get(name) or 'none'}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
