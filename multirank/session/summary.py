"""The header and the closing summary, as lines of text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from multirank import installed
from multirank.bugs import marker
from multirank.bugs.verdicts import WORST_FIRST
from multirank.launch.gpus import placement
from multirank.launch.options import Options
from multirank.results import text
from multirank.results.record import Record

_ADVICE = {
    "fixed": "close the range",
    "unconfirmed": "passes in a range that was proven on another device",
    "masked": "another bug gets there first",
}


def header(chosen: Options) -> list[str]:
    versions = (
        f"{name} {found or 'not installed'}" for name, found in installed.versions().items()
    )
    return [
        f"multirank: {', '.join(versions)}",
        f"multirank: {placement.describe(chosen)}",
    ]


def closing(records: Sequence[Record], notes: Iterable[str]) -> list[str]:
    ran = [record for record in records if record.backend and record.verdict != "skipped"]
    places = Counter(map(_place, ran))
    standins = sorted({name for record in ran for name in record.standins})
    skips = Counter(r.skip_reason for r in records if r.verdict == "skipped")
    return [
        *_bugs(records),
        *(f"{_tests(count)} ran on {place}" for place, count in places.most_common()),
        *([f"stand-ins for a GPU or NCCL: {'; '.join(standins)}"] if standins else []),
        *(f"{count} skipped: {text.line(reason)}" for reason, count in skips.most_common()),
        *notes,
    ]


def _place(record: Record) -> str:
    shared = ", ranks sharing GPUs" if record.shared_gpus else ""
    return f"{record.device} with {record.backend}{shared}, {record.launch}"


def _bugs(records: Sequence[Record]) -> list[str]:
    """One line for each bug, under the worst of the verdicts that its tests gave it."""
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for bug in record.bugs:
            tallies[bug.id][bug.verdict] += 1
    rows = []
    for bug_id, tally in tallies.items():
        verdicts = sorted(tally, key=WORST_FIRST.index)
        counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in verdicts)
        advice = f": {_ADVICE[verdicts[0]]}" if verdicts[0] in _ADVICE else ""
        rows.append((verdicts[0], bug_id, f"{marker.link(bug_id)}  ({counts}{advice})"))
    rows.sort(key=lambda row: (WORST_FIRST.index(row[0]), row[1]))
    first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [f"{verdict:{first}}  {bug_id:{second}}  {rest}" for verdict, bug_id, rest in rows]


def _tests(count: int) -> str:
    return "1 test" if count == 1 else f"{count} tests"
