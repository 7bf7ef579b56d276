"""Says that ranks are starting, and in a long run how much is left."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Mapping

import pytest

from multirank import suite
from multirank.plugin import collection
from multirank.results import file

EVERY = 60.0
"""Seconds between two estimates."""
_KEY = "multirank/durations"


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._left: set[str] = set()
        self._count = 0
        self._taken: dict[str, float] = {}
        self._first_ended = self._said = 0.0
        self._weights: dict[str, float] | None = None
        self._timed: dict[str, float] = {}
        """The tests that have ended since the first, which paid for the start of the ranks."""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(map(collection.starts_ranks, session.items)):
            self._begin(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if ids and self._config.getini("multirank_suite"):
            self._begin(ids)

    def _begin(self, tests: Iterable[str]) -> None:
        if not self._count and not self._config.option.collectonly:
            self._left = set(tests)
            self._count, self._said = len(self._left), time.monotonic()
            self._say("starting ranks; the first test waits while they import torch")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (report.when == "call" and not report.skipped) or hasattr(report, "wasxfail"):
            self._taken[report.nodeid] = round(report.duration, 2)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid not in self._left:
            return
        now = time.monotonic()
        self._left.remove(nodeid)
        if not self._first_ended:
            self._first_ended = now
            return
        self._timed[nodeid] = max(self._taken.get(nodeid, 0), 0.01)
        if self._left and now - self._said >= EVERY:
            self._said = now
            if self._weights is None:
                self._weights = self._earlier_durations()
            at_once = sum(self._timed.values()) / max(now - self._first_ended, 0.01)
            left = work_left(self._timed, self._left, self._weights) / at_once
            minutes = "under a minute" if left < 60 else f"about {left / 60:.0f} min"
            self._say(
                f"{self._count - len(self._left)} of {self._count} tests done, {minutes} left"
            )

    def pytest_sessionfinish(self) -> None:
        if self._count and self._taken and (cache := getattr(self._config, "cache", None)):
            cache.set(_KEY, cache.get(_KEY, {}) | self._taken)

    def _earlier_durations(self) -> dict[str, float]:
        """This machine's, or for the suite those of its fullest stored run."""
        found = {}
        stored = suite.stored_runs()
        if stored and self._config.rootpath == suite.root():
            fullest = file.read(max(stored, key=lambda path: path.stat().st_size))
            found = {name: record.duration for name, record in fullest.records.items()}
        cache = getattr(self._config, "cache", None)
        return found | (cache.get(_KEY, {}) if cache else {})

    def _say(self, text: str) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None and self._config.option.verbose >= -1:
            if terminal._tw.width_of_current_line:
                terminal.line("")
            terminal.line(f"multirank: {text}")
            terminal.currentfspath = None  # so that the next dot has its file's name before it
            terminal.flush()


def work_left(
    taken: Mapping[str, float], left: Iterable[str], earlier: Mapping[str, float]
) -> float:
    """In seconds of tests. Earlier durations say how they compare, as cheap ones may come first."""
    again = [name for name in taken if name in earlier]
    pace = (1 + sum(taken[name] for name in again)) / (1 + sum(earlier[name] for name in again))
    usual = statistics.fmean(
        [s for name, s in taken.items() if name not in earlier] or taken.values()
    )
    return sum(earlier[name] * pace if name in earlier else usual for name in left)
