"""What changed from one run to another, and whether any of it is worse."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from multirank.bugs import entries, marker
from multirank.results.record import NOT_FINITE, Record, Run
from multirank.results.text import CUT

MISSING = "missing"
DIRECTIONS = ("worse", "found", "better", "other")
GROWTH = 10
"""A mismatch this many times larger is no longer the one that was accepted."""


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
        if self.old and _left_the_gpu(self.old, self.new):
            return f"it ran on cuda, and now runs on cpu: {self.new.signature}".removesuffix(": ")
        if self.old and _has_grown(self.old, self.new):
            return f"the mismatch grew from {_size(self.old)} to {_size(self.new)}"
        if self.old and _is_another_bug(self.old, self.new):
            return f"{_names(self.old)} -> {_names(self.new)}"
        if self.new.verdict in ("fixed", "known"):
            return _names(self.new)
        return self.new.skip_reason or self.new.signature

    @property
    def bugs(self) -> list[str]:
        """Those that the test showed, or was expected to, before or after."""
        if self.new is None or self.new.verdict == "skipped":
            return []
        ran = (
            r for r in (self.old, self.new) if r and r.verdict not in ("new", "skipped", "error")
        )
        return sorted({bug for record in ran for bug in _bugs(record)})


@dataclass
class Diff:
    versions: list[str]
    problems: list[str]
    """What is worse about the new run as a whole."""
    worse: list[Change] = field(default_factory=list)
    better: list[Change] = field(default_factory=list)
    other: list[Change] = field(default_factory=list)
    found: list[Change] = field(default_factory=list)
    """Failures of drawn tests that the old run lacks. Nothing says that they ever passed."""
    still_failing: int = 0
    notes: list[str] = field(default_factory=list)
    """How the runs differ in what was asked of them. The text is theirs, and may be anything."""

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
    diff.notes = list(_notes(old, new))
    return diff


def grouped(changes: list[Change]) -> list[list[Change]]:
    """Changes of one kind and one signature together, largest group first."""
    groups = defaultdict(list)
    for change in changes:
        groups[change.verdicts, gist(change.cause), tuple(change.bugs)].append(change)
    return sorted(groups.values(), key=len, reverse=True)


def about(bug_id: str) -> str:
    """The bug in one line. One of another project is in no catalogue, and has only its link."""
    entry = entries.load().get(bug_id)
    return f"{bug_id}: {entry.breaks if entry else marker.link(bug_id)}"


def is_same_failure(first: str, second: str) -> bool:
    """By their signatures. Older files have only the start of one, with no mark of the cut."""
    ours, theirs = (
        [gist(piece.partition(' File "')[0]) for piece in text.split(CUT) if piece]
        for text in (first, second)
    )
    return bool(first) == bool(second) and all(a == b for a, b in zip(ours, theirs, strict=False))


def gist(signature: str) -> str:
    """A signature without the sizes, addresses and ranks that differ from case to case."""
    return re.sub(r"0x[0-9a-f]+|(?<![#\d])\d+(\.\d+)?(e-?\d+)?", "N", signature)


def _direction(old: Record | None, new: Record | None) -> str | None:
    if new is None and old is not None and old.drawn:
        return None
    if old is None and new is not None and new.drawn:
        return "found" if new.has_failed else None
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
    is_another_failure = _standing(new) == 2 and not is_same_failure(old.signature, new.signature)
    if is_another_failure or _is_another_bug(old, new) or _has_grown(old, new):
        return "worse"  # the failure that was accepted is not this one
    return None if (old.verdict, _bugs(old)) == (new.verdict, _bugs(new)) else "other"


def _standing(record: Record) -> int:
    """0 if the recipe works, 1 if it meets a known bug, 2 if it fails any other way."""
    if record.verdict in ("passed", "unconfirmed", "fixed"):
        return 0
    return 1 if record.verdict == "known" else 2


def _left_the_gpu(old: Record, new: Record) -> bool:
    return old.device == "cuda" and new.device in ("cpu", "fake") and new.verdict != "skipped"


def _is_another_bug(old: Record, new: Record) -> bool:
    return old.verdict == new.verdict == "known" and bool(_bugs(new) - _bugs(old))


def _has_grown(old: Record, new: Record) -> bool:
    return bool(old.mismatch_size) and new.mismatch_size / old.mismatch_size >= GROWTH - 1e-9


def _size(record: Record) -> str:
    return (
        "NaN or infinity" if record.mismatch_size >= NOT_FINITE else f"{record.mismatch_size:.3g}"
    )


def _names(record: Record) -> str:
    return ", ".join(sorted(_bugs(record)))


def _bugs(record: Record) -> set[str]:
    return {bug.id for bug in record.bugs if bug.verdict == record.verdict != "passed"}


def _label(record: Record | None) -> str:
    return MISSING if record is None else record.verdict


def _notes(old: Run, new: Run) -> Iterator[str]:
    before, after = old.setting, new.setting
    if before.selection and after.selection:
        if before.selection != after.selection:
            yield f"the selections differ: {before.selection} -> {after.selection}"
    elif old.records.keys() - new.records.keys():
        yield "the selections may differ: not both files say which tests were asked for"
    for name in ("seed", "nproc", "device"):
        if getattr(before, name) != getattr(after, name):
            yield f"the runs differ in {name}: {getattr(before, name)} -> {getattr(after, name)}"


def _versions(old: Run, new: Run) -> list[str]:
    before, after = (
        run.setting.versions | {"torch commit": run.setting.torch_commit} for run in (old, new)
    )
    return [
        f"{name} {before.get(name) or 'none'} -> {after.get(name) or 'none'}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
