"""Gathers the run's records in the process that reports them, which under xdist runs no test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from multirank.launch.options import Options
from multirank.plugin import collection, describe, judging, options, summary
from multirank.results import file, markdown, origin, text
from multirank.results.record import Record, Run, Setting

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_RAN_TO_THE_END = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)


class Tally:
    def __init__(self, config: pytest.Config, chosen: Options) -> None:
        self._config = config
        self._chosen = chosen
        self._is_suite: bool = config.getini("multirank_suite")
        self._header_shown = False
        self._in_use = self._is_suite
        self._records: dict[str, Record] = {}
        self._notes: dict[str, None] = {}
        self._reruns: dict[str, int] = {}
        self._path = options.path(config, "multirank_results")
        self._previous: Path | None = None
        self._writer: file.Writer | None = None
        self._lost_results = False
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        # Other projects' runs load this plugin too, and most keep no results.
        is_kept = self._path is not None or self._step_summary
        self._commit = origin.commit_of(config.rootpath) if is_kept else ("", "")

    def _header(self) -> list[str]:
        self._header_shown = True
        return summary.header(self._chosen)

    def _setting(self) -> Setting:
        return dataclasses.replace(
            describe.this_run(self._chosen),
            seed=self._config.getoption("multirank_seed", 0),
            selection=describe.selection(self._config),
        )

    def pytest_sessionstart(self) -> None:
        path = self._path
        if path is not None and not self._config.option.collectonly:
            try:
                self._previous = file.set_aside(path)
                self._writer = file.Writer(path, self._setting())
            except OSError as error:
                raise pytest.UsageError(f"--multirank-results: {path}: {error.strerror}") from None

    def pytest_report_header(self) -> list[str]:
        return self._header() if self._is_suite else []

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        if self._header_shown or self._config.option.verbose < 0:
            return []
        return self._header() if any(map(collection.uses_multirank, items)) else []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._keep(judging.plain_record(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == "rerun":  # pytest-rerunfailures: this attempt does not count
            self._records.pop(report.nodeid, None)
            self._reruns[report.nodeid] = getattr(report, "rerun", 0) + 1
        elif report.when == "teardown" and self._is_of_a_dropped_attempt(report):
            report.user_properties = judging.without_verdict(report.user_properties)  # for JUnit
        elif hasattr(report, "multirank_says_nothing"):
            return
        elif (data := getattr(report, "multirank", None)) is not None:
            self._in_use = True
            self._notes |= dict.fromkeys(vars(report)["multirank_notes"])
            self._keep(Record.from_dict(data))
        elif report.when == "call" or not report.passed:
            self._keep(judging.plain_record(report))

    def _is_of_a_dropped_attempt(self, report: pytest.TestReport) -> bool:
        return getattr(report, "rerun", 0) < self._reruns.get(report.nodeid, 0)

    def _keep(self, record: Record) -> None:
        earlier = self._records.get(record.id)
        if earlier is not None and earlier.has_failed and not record.has_failed:
            return  # a failed subtest stays a failure
        record.reruns += self._reruns.get(record.id, 0)
        record.date, (record.commit, record.commit_date) = describe.now(), self._commit
        self._records[record.id] = record
        if self._writer is not None:
            with self._writing():
                self._writer.add(record)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """The tests go on without their results file, and the run fails at its end."""
        try:
            yield
        except OSError as error:
            self._writer, self._lost_results = None, True
            self._say(f"FAILED: {self._path} is incomplete: {error.strerror}")

    def _say(self, note: str) -> None:
        self._in_use = True
        self._notes[text.line(note, 1000)] = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        verdicts = {record.verdict for record in self._records.values()}
        if self._is_suite and verdicts == {"skipped"} and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._notes["FAILED: every test was skipped, so this run shows nothing"] = None
        cut_short = session.shouldfail or session.shouldstop
        complete = session.exitstatus in _RAN_TO_THE_END and not cut_short
        if self._writer is not None:
            with self._writing():
                self._writer.close(complete=complete)
        if self._lost_results and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._step_summary and self._in_use and self._records:
            self._write_step_summary(self._step_summary, complete)
        if self._previous and (self._lost_results or not complete or not self._records):
            self._say(f"the results of an earlier run are kept in {self._previous}")
        if flaky := sum(r.reruns > 0 and not r.has_failed for r in self._records.values()):
            self._notes[f"{flaky} passed only when run again"] = None

    def _write_step_summary(self, path: str, complete: bool) -> None:
        written = markdown.summary(Run(self._setting(), self._records, complete))
        try:
            with open(path, "a", encoding="utf-8") as step_summary:
                print(written, file=step_summary)
        except OSError as error:
            self._say(f"GITHUB_STEP_SUMMARY: {path} could not be written: {error.strerror}")

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._config.option.multirank_gaps:
            terminalreporter.section("gaps from the reference, and their tolerances")
            for line in summary.gaps(self._records.values()):
                terminalreporter.line(line)
        lines = summary.closing(list(self._records.values()), self._notes)
        if self._in_use and lines:
            terminalreporter.section("multirank")
            for line in ([] if self._header_shown else self._header()) + lines:
                terminalreporter.line(line)
