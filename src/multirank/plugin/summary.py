"""The header and the closing summary, as lines of text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from multirank.base import installed
from multirank.bugs import entries, marker
from multirank.bugs.verdicts import WORST_FIRST
from multirank.catalogue import listing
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
    if record.device == placement.FAKE.device:
        return f"a fake accelerator with {record.backend}, {record.launch}: this was no GPU"
    shared = ", ranks sharing GPUs" if record.shared_gpus else ""
    return f"{record.device} with {record.backend}{shared}, {record.launch}"


def gaps(records: Iterable[Record]) -> Iterator[str]:
    """Of each kind, the one that came nearest to its tolerance."""
    for record in records:
        if record.gaps:
            yield f"{text.line(record.id.partition('::')[2])}: {record.verdict}"
        for kind, (gap, allowed) in record.gaps.items():
            beyond = "  beyond" if gap > allowed else ""
            yield f"    {kind:22} {gap:9.2g}  of {allowed:.2g}{beyond}"


def _bugs(records: Sequence[Record]) -> Iterator[str]:
    """Each bug under the worst of the verdicts that its tests gave it, and in words if it shows."""
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for bug_id in {bug.id for bug in record.bugs}:
            tallies[bug_id][record.verdict_of(bug_id)] += 1
    rows = [(sorted(t, key=WORST_FIRST.index), bug_id) for bug_id, t in tallies.items()]
    rows.sort(key=lambda row: (WORST_FIRST.index(row[0][0]), row[1]))
    first = max((len(verdicts[0]) for verdicts, _ in rows), default=0)
    second = max((len(bug_id) for _, bug_id in rows), default=0)
    for verdicts, bug_id in rows:
        counts = ", ".join(f"{tallies[bug_id][verdict]} {verdict}" for verdict in verdicts)
        advice = f": {_ADVICE[verdicts[0]]}" if verdicts[0] in _ADVICE else ""
        entry = entries.load().get(bug_id)
        link = listing.link(entry) if entry else marker.link(bug_id)
        yield f"{verdicts[0]:{first}}  {bug_id:{second}}  {link}  ({counts}{advice})"
        if entry:
            yield f"{'':{first}}  {entry.breaks}"
        if entry and verdicts[0] not in ("passed", "fixed", "skipped"):
            yield f"{'':{first}}  Workaround: {entry.workaround or 'none known'}"


def _tests(count: int) -> str:
    return "1 test" if count == 1 else f"{count} tests"
