"""Runs side by side: what each showed of every bug, and of every combination of features."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from multirank import installed
from multirank.bugs.verdicts import WORST_FIRST
from multirank.results.record import Record, Run

NOT_RUN = "not run"


@dataclass(frozen=True)
class Summary:
    """Of several tests in one run."""

    verdict: str
    counts: str
    devices: list[str]
    show_counts: bool


@dataclass(frozen=True)
class Row:
    name: str
    cells: list[Summary]


def in_order(runs: Iterable[Run]) -> list[Run]:
    def key(run: Run) -> object:
        versions = [_version(run.setting.versions.get(name)) for name in installed.PACKAGES]
        return versions, run.setting.device, run.setting.started

    return sorted(runs, key=key)  # type: ignore[arg-type]


def title(run: Run) -> str:
    versions = run.setting.versions
    text = f"torch {versions.get('torch')}"
    text += f", ao {versions['torchao']}" if versions.get("torchao") else ""
    return text if run.complete else f"{text}, incomplete"


def describe(run: Run) -> str:
    setting = run.setting
    versions = ", ".join(f"{name} {found}" for name, found in setting.versions.items() if found)
    gpus = "".join(f", {count} x {name}" for name, count in Counter(setting.gpus).items())
    return f"{versions}; {setting.device} with {setting.backend}{gpus}; {setting.started}"


def counts(records: Iterable[Record]) -> str:
    return _counts([record.verdict for record in records]) or "no test"


def bug_verdict(record: Record, bug_id: str) -> str | None:
    """The worst that a test says of a bug. A test that died of another bug says nothing more."""
    verdicts = [bug.verdict for bug in record.bugs if bug.id == bug_id]
    worst = min(verdicts, key=WORST_FIRST.index, default=None)
    return "masked" if worst == "passed" and record.signature else worst


def bug_rows(runs: Sequence[Run]) -> list[Row]:
    seen: dict[str, list[list[tuple[str, Record]]]] = defaultdict(lambda: [[] for _ in runs])
    for column, run in enumerate(runs):
        for record in run.records.values():
            for bug_id in {bug.id for bug in record.bugs}:
                seen[bug_id][column].append((str(bug_verdict(record, bug_id)), record))
    return [Row(name, [_of_a_bug(cell) for cell in seen[name]]) for name in sorted(seen)]


def feature_rows(runs: Sequence[Run]) -> list[Row]:
    seen: dict[str, list[list[tuple[str, Record]]]] = defaultdict(lambda: [[] for _ in runs])
    for column, run in enumerate(runs):
        for record in run.records.values():
            if record.features:
                seen[" + ".join(record.features)][column].append((record.verdict, record))
    return [Row(name, [_summary(cell, True) for cell in seen[name]]) for name in sorted(seen)]


def _of_a_bug(cell: list[tuple[str, Record]]) -> Summary:
    """One test that got through says more of a bug than another that was stopped on the way."""
    telling = [pair for pair in cell if pair[0] != "masked"]
    return _summary(telling if any(v == "passed" for v, _ in telling) else cell, False)


def _summary(cell: list[tuple[str, Record]], show_counts: bool) -> Summary:
    verdicts = [verdict for verdict, _ in cell]
    devices = {r.device for verdict, r in cell if r.device and verdict != "skipped"}
    worst = min(verdicts, key=WORST_FIRST.index, default=NOT_RUN)
    return Summary(worst, _counts(verdicts), sorted(devices), show_counts)


def _counts(verdicts: list[str]) -> str:
    tally = Counter(verdicts)
    return ", ".join(f"{tally[verdict]} {verdict}" for verdict in WORST_FIRST if tally[verdict])


def _version(text: str | None) -> Version:
    try:
        return Version(text or "0")
    except InvalidVersion:
        return Version("0")
