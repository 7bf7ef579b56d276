"""Shows the ranks' stacks when pytest-timeout ends a test before the call's own timeout does."""

from __future__ import annotations

import sys
import threading
from typing import Any

import pytest

from multirank.launch.driver.call import Call
from multirank.launch.driver.launcher import Launcher

_LEAD = 1.5
"""Seconds. With its `thread` method, pytest-timeout exits at once, so the stacks come before."""


class Timeouts:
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
