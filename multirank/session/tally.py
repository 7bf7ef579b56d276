"""Gathers the run's records in the process that reports them, which under xdist runs no test."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from multirank.launch.settings import Settings
from multirank.results import describe, markdown
from multirank.results.file import Writer
from multirank.results.record import Record, Run
from multirank.session import collection, judging, options, summary

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_RAN_TO_THE_END = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)


class Tally:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._is_suite: bool = config.getini("multirank_suite")
        self._header_shown = False
        self._in_use = self._is_suite
        self._records: dict[str, Record] = {}
        self._notes: dict[str, None] = {}
        self._writer: Writer | None = None
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY")

    def _header(self) -> list[str]:
        self._header_shown = True
        return summary.header(self._settings)

    def pytest_sessionstart(self) -> None:
        path = options.path(self._config, "multirank_results")
        if path is not None and not self._config.option.collectonly:
            try:
                self._writer = Writer(path, describe.this_run(self._settings))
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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (data := getattr(report, "multirank", None)) is not None:
            self._in_use = True
            self._notes |= dict.fromkeys(vars(report)["multirank_notes"])
            self._keep(Record.from_dict(data))
        elif report.when == "call" or not report.passed:
            self._keep(judging.plain_record(report))

    def _keep(self, record: Record) -> None:
        earlier = self._records.get(record.id)
        if earlier is not None and earlier.has_failed and not record.has_failed:
            return  # a failed subtest stays a failure
        self._records[record.id] = record
        if self._writer is not None:
            self._writer.add(record)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        verdicts = {record.verdict for record in self._records.values()}
        if self._is_suite and verdicts == {"skipped"} and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._notes["FAILED: every test was skipped, so this run shows nothing"] = None
        cut_short = session.shouldfail or session.shouldstop
        complete = session.exitstatus in _RAN_TO_THE_END and not cut_short
        if self._writer is not None:
            self._writer.close(complete=complete)
        if self._step_summary and self._in_use and self._records:
            run = Run(describe.this_run(self._settings), self._records, complete)
            with open(self._step_summary, "a", encoding="utf-8") as file:
                print(markdown.summary(run), file=file)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        lines = summary.closing(list(self._records.values()), self._notes)
        if self._in_use and lines:
            terminalreporter.section("multirank")
            for line in ([] if self._header_shown else self._header()) + lines:
                terminalreporter.line(line)
