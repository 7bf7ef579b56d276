"""Where the evidence for an answer ends, from the stored runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.version import Version

from multirank import suite
from multirank.bugs import ranges
from multirank.bugs.entries import Entry
from multirank.bugs.verdicts import SHOWN
from multirank.catalogue import versions
from multirank.catalogue.versions import Versions
from multirank.results import file, headings, jobs
from multirank.results.record import Run


class StoredRuns:
    """A run stands for the minor releases that it had."""

    def __init__(self) -> None:
        self._runs = [_read(path, path.stat().st_mtime_ns) for path in suite.stored_runs()]
        self._shown = [
            {bug.id for r in run.records.values() for bug in r.bugs if bug.verdict in SHOWN}
            for run in self._runs
        ]

    def show(self, entry: Entry, given: Versions) -> bool:
        """Whether the bug was seen on these releases of torch and of what its range names."""
        named = {r.name for text in entry.ranges for r in ranges.parse_described(text)}
        wanted = {name: given[name] for name in {"torch", *named} & given.keys()}
        pairs = zip(self._runs, self._shown, strict=True)
        return any(entry.id in shown and _is_of(run, wanted) for run, shown in pairs)

    def limits(self, given: Versions) -> Iterator[str]:
        never = {name: v for name, v in given.items() if not self._of({name: v})}
        for name, version in given.items():
            if name in never:
                yield self._never_run(name, version)
            elif ranges.is_prerelease(Version(version)):
                yield f"{name} {version} was never run, and is counted as its release."
        if never or not given:
            return
        together, most = self._of(given), max(len(run.records) for run in self._runs)
        if not together:
            yield f"{versions.in_words(given)} were never run together."
        elif 2 * (count := max(len(run.records) for run in together)) < most:
            yield (
                f"Only {count} tests ran on {versions.in_words(given)}, against {most} on the "
                "best-covered releases."
            )

    def main(self) -> list[Run]:
        return headings.main_runs(self._runs)

    def architectures(self) -> set[str]:
        return {jobs.of(name).model for run in self._runs for name in run.records} - {""}

    def devices(self) -> set[str]:
        return {r.device for run in self._runs for r in run.records.values() if r.device}

    def _of(self, given: Versions) -> list[Run]:
        return [run for run in self._runs if _is_of(run, given)]

    def _never_run(self, name: str, version: str) -> str:
        texts = (run.setting.versions.get(name) for run in self._runs)
        tried = sorted(Version(text) for text in texts if text)
        span = f" The stored runs have some from {tried[0]} to {tried[-1]}." if tried else ""
        return f"{name} {version} was never run, so it may have other bugs than these.{span}"


@functools.cache
def _read(path: Path, changed: int) -> Run:
    return file.read(path)


def _is_of(run: Run, given: Mapping[str, str]) -> bool:
    had = run.setting.versions
    return all(_minor(had.get(name)) == _minor(version) for name, version in given.items())


def _minor(version: str | None) -> tuple[int, int] | None:
    return (Version(version).major, Version(version).minor) if version else None
