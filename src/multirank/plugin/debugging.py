"""Lets `--pdb` and pytest-timeout reach the ranks."""

from __future__ import annotations

import sys
import threading
from typing import Any

import pytest

from multirank.base import chains
from multirank.launch.driver.call import Call
from multirank.launch.driver.launcher import Launcher


class PostMortem:
    """Makes `--pdb` stop on the rank that failed, and not in the test that only heard of it."""

    """Takes the place of pytest's own plugin, and leaves every other failure to that."""

    def __init__(self, launcher: Launcher, pytests: Any) -> None:
        self._launcher = launcher
        self._pytests = pytests

    @classmethod
    def install(cls, config: pytest.Config, launcher: Launcher) -> None:
        if pytests := config.pluginmanager.get_plugin("pdbinvoke"):
            config.pluginmanager.unregister(pytests)
            config.pluginmanager.register(cls(launcher, pytests), "multirank-pdb")

    def pytest_exception_interact(
        self, node: pytest.Item, call: pytest.CallInfo[Any], report: pytest.TestReport
    ) -> None:
        kept = self._launcher.call
        errors = list(chains.printed(call.excinfo.value)) if call.excinfo else []
        if not (kept and kept.examinable and any(e is kept.outcome.error for e in errors)):
            self._pytests.pytest_exception_interact(node=node, call=call, report=report)
            return
        terminal = node.config.get_terminal_writer()
        terminal.line()
        for title, text in report.sections:
            terminal.sep(">", title)
            terminal.line(text.rstrip("\n"))
        terminal.sep(">", "traceback")
        report.toterminal(terminal)
        terminal.sep(">", f"entering PDB on rank {kept.examinable.name}")
        terminal.flush()
        if kept.examine():
            pytest.exit("Quitting debugger")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._pytests.pytest_internalerror(excinfo=excinfo)


_LEAD = 1.5
"""Seconds. With its `thread` method, pytest-timeout exits at once, so the stacks come before."""


class Timeouts:
    """Shows the ranks' stacks when pytest-timeout ends a test before the call's timeout does."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._timer: threading.Timer | None = None
        launcher.on_interrupt = self._add_stacks

    def _add_stacks(self, error: BaseException, call: Call) -> None:
        """With its `signal` method, it fails the test from wherever the test is waiting."""
        if isinstance(error, pytest.fail.Exception):
            error.msg = f"{error.msg}\n\n{call.stacks()}"

    def _print_stacks(self) -> None:
        if call := self._launcher.call:
            print(f"The test is about to time out.\n\n{call.stacks()}", file=sys.stderr, flush=True)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        if settings.method == "thread":
            seconds = max(settings.timeout - _LEAD, settings.timeout / 2)
            self._timer = threading.Timer(seconds, self._print_stacks)
            self._timer.daemon = True
            self._timer.start()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
