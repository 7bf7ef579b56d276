"""Thins a sweep: a test that fares alike on the sets around a set need not run on that set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from multirank import suite
from multirank.base.errors import BadInput
from multirank.bugs.verdicts import SHOWN
from multirank.releases.sets import ReleaseSet
from multirank.results import file
from multirank.results.record import Record


def in_order(releases: Sequence[ReleaseSet], out: Path) -> list[ReleaseSet]:
    """Those that lie between others come last. Raises BadInput if one would lack their results."""
    first = [release for release in releases if not release.between]
    last = [release for release in releases if release.between]
    coming = {release.name for release in first}
    for release in last:
        for name in release.between:
            if name not in coming and not (out / f"{name}.jsonl").exists():
                raise BadInput(f"{release.name} needs results of {name} in {out}: add --set {name}")
    return [*first, *last]


def settled(release: ReleaseSet, out: Path) -> list[str]:
    """The tests that ended alike on all of its neighbours, and did not fail.

    Never a report, as its bug may come and go between two sets. And only those with parameters:
    pytest deselects by the start of an id, and theirs have a clear end.
    """
    paths = [out / f"{name}.jsonl" for name in release.between]
    if not paths or not all(path.exists() for path in paths):  # one of them would not install
        return []
    first, *others = (file.read(path).records for path in paths)
    return [
        test
        for test, record in first.items()
        if test.endswith("]") and not test.startswith(suite.REPORTS) and not record.has_failed
        if all(test in other and _ending(other[test]) == _ending(record) for other in others)
    ]


def _ending(record: Record) -> tuple[str, set[tuple[str, str]]]:
    return record.verdict, {(bug.id, bug.when) for bug in record.bugs if bug.verdict in SHOWN}
