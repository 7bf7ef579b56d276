"""Runs side by side: what each showed of every bug, and of every combination of features."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement

from multirank import suite
from multirank.bugs import entries, ranges
from multirank.bugs.entries import Entry
from multirank.bugs.verdicts import SHOWN, WORST_FIRST
from multirank.results import headings, origin
from multirank.results.record import Record, Run

IN_RANGE = "in range, not run"
OUT_OF_RANGE = "out of range"
"""Its tests were stopped by another bug, on versions that no range of this one holds."""
NOT_RUN = "not run"
STATES = (*WORST_FIRST[:-1], OUT_OF_RANGE, "skipped", NOT_RUN)
"""What a test can say of a bug, worst first."""
PRESENT = ("regressed", "known", "masked", IN_RANGE)
"""The states in which a release has the bug."""
_HARMLESS = STATES[STATES.index("passed") :]

Said = list[tuple[str, Record]]
"""Tests, each with what it says of a bug."""


@dataclass(frozen=True)
class BugRow:
    id: str
    entry: Entry | None
    """None for a bug of another project."""
    ranges: list[str]
    error: str
    """The start of a failure in which it showed."""
    cells: list[tuple[str, list[str]]]
    """For each run, the state and the devices on which that was seen."""


def describe(run: Run) -> str:
    setting = run.setting
    versions = ", ".join(f"{name} {found}" for name, found in setting.versions.items() if found)
    gpus = f", {headings.gpus(setting)}" if setting.gpus else ""
    age = origin.age(run.records.values())
    return f"{versions}; {setting.device} with {setting.backend}{gpus}; {setting.started}; {age}"


def counts(records: Iterable[Record]) -> str:
    tally = Counter(record.verdict for record in records)
    return ", ".join(f"{tally[v]} {v}" for v in WORST_FIRST if tally[v]) or "no test"


def devices(records: Iterable[Record]) -> list[str]:
    return sorted({r.device for r in records if r.device and r.verdict != "skipped"})


def bug_state(record: Record, bug_id: str) -> str:
    """The worst that a test says of a bug that it is marked with."""
    worst = record.verdict_of(bug_id)
    return OUT_OF_RANGE if worst == "passed" and record.signature else worst


def bug_rows(runs: Sequence[Run], *, unmarked_too: bool = True) -> list[BugRow]:
    """Runs of the suite get a row for each bug of the catalogue, even one that none tested."""
    known = entries.load()
    said: dict[str, list[Said]] = defaultdict(lambda: [[] for _ in runs])
    for column, run in enumerate(runs):
        for record in run.records.values():
            if record.bugs:
                for bug_id in {bug.id for bug in record.bugs}:
                    said[bug_id][column].append((bug_state(record, bug_id), record))
    latest = _latest(runs)
    is_suite = unmarked_too and is_of_the_suite(latest)
    marked = defaultdict(set)
    for bug in (bug for record in latest.values() for bug in record.bugs):
        marked[bug.id].add(bug.when)
    rows = []
    for bug_id in sorted(said.keys() | (known if is_suite else ()), key=_by_number):
        entry = known.get(bug_id)
        whens = entry.ranges if entry else sorted(marked[bug_id])
        cells = [_cell(bug_id, whens, *pair) for pair in zip(runs, said[bug_id], strict=True)]
        errors = (r.signature for cell in said[bug_id] for state, r in cell if state in SHOWN)
        rows.append(BugRow(bug_id, entry, whens, next(errors, ""), cells))
    return rows


def is_of_the_suite(tests: Iterable[str]) -> bool:
    files = {name.partition("::")[0] for name in tests if "::" in name}
    return any(os.path.isfile(suite.root() / name) for name in files)


def are_partial(runs: Sequence[Run]) -> list[bool]:
    """Whether each lacks tests that it could have had.

    The suite's architectures differ with transformers, and its grid is drawn anew at times. So a
    run of the suite is held against the largest, and may have a tenth less.
    """
    names = {name for run in runs for name in run.records}
    if not is_of_the_suite(names):
        return [len(run.records) < len(names) for run in runs]
    sizes = [sum(not n.startswith(suite.ARCHITECTURES) for n in run.records) for run in runs]
    return [size < 0.9 * max(sizes) for size in sizes]


def combinations(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The tests of each combination of features, in any of the runs."""
    found = defaultdict(list)
    for name, words in features(runs).items():
        if words:
            found[" + ".join(words)].append(name)
    return dict(sorted(found.items()))


def features(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Of every test. A record that pytest alone made, as for some skips, names none."""
    found: dict[str, list[str]] = {}
    for run in runs:
        for name, record in run.records.items():
            if not found.get(name):
                found[name] = record.features
    return found


def holds(when: str, run: Run) -> bool:
    """A nightly at a bound may have the bug, so it counts. What cannot be read holds nothing."""
    try:
        at = ranges.locate(_parsed(when), run.setting.versions.get)
    except ValueError:
        return False
    return at.inside or not at.certain


@functools.cache
def _parsed(when: str) -> list[Requirement]:
    return ranges.parse_described(when)


def _cell(bug_id: str, whens: Sequence[str], run: Run, said: Said) -> tuple[str, list[str]]:
    state = min((state for state, _ in said), key=STATES.index, default=NOT_RUN)
    if state in _HARMLESS and any(holds(when, run) for when in whens):
        # A test that has the bug only on other releases passes here, and proves nothing.
        ran = (record for _, record in said if record.verdict != "skipped")
        tried = {bug.when for record in ran for bug in record.bugs if bug.id == bug_id}
        if not any(holds(when, run) for when in tried):
            return IN_RANGE, []
    return state, devices(record for its, record in said if its == state)


def _latest(runs: Sequence[Run]) -> dict[str, Record]:
    """Each test as it last ran, so that a range which has since been closed is not believed."""
    found: dict[str, Record] = {}
    for run in sorted(runs, key=lambda run: run.setting.started):
        found |= run.records
    return found


def _by_number(bug_id: str) -> tuple[str, int, str]:
    name, _, number = bug_id.partition("#")
    return name.lower(), len(number), bug_id
