"""Hands what happens on the ranks to pytest, as if it had happened in the test itself."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

import pytest

from multirank.launch import payload
from multirank.launch.protocol import Coverage, Forwarding, Logged, ThreadFailed, Warned

# What pytest-cov sets from its own options. The rest comes from the configuration file.
_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


class Relay:
    """The `Observer` of one call."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._warnings: dict[object, Warned | ThreadFailed] = {}
        self._is_debugging = False

    @property
    def is_live(self) -> bool:
        return bool(self._config.getoption("capture", None) == "no")

    def forwarding(self) -> Forwarding:
        loggers = logging.root.manager.loggerDict.copy()
        levels = {name: level for name, it in loggers.items() if (level := getattr(it, "level", 0))}
        post_mortem = bool(self._config.getoption("usepdb", False))
        return Forwarding(levels | {"": logging.root.level}, self._coverage(), post_mortem)

    def _coverage(self) -> Coverage | None:
        running = "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()
        if not running:
            return None
        folder = self._config.invocation_params.dir
        options = {f"run:{name}": running.get_option(f"run:{name}") for name in _COVERAGE_OPTIONS}
        options["run:data_file"] = os.path.join(folder, running.get_option("run:data_file"))
        return Coverage(str(folder), running.config.config_file, options)

    def printed(self, rank: int, stream: str, line: str) -> None:
        print(f"[rank {rank}] {line}", file=getattr(sys, stream), flush=True)

    def heard(self, rank: int, event: Warned | ThreadFailed | Logged) -> None:
        if isinstance(event, Warned):
            self._warnings.setdefault((event.text, event.file, event.line), event)
        elif isinstance(event, ThreadFailed):
            self._warnings.setdefault(event.text, event)
        elif logging.root.handlers:
            # To the root's handlers alone: those that modules add have had it on the rank.
            fields = event.fields | {"rank": rank, "processName": f"rank {rank}"}
            logging.root.callHandlers(logging.makeLogRecord(fields))

    def warn(self) -> None:
        """Each warning once, however many ranks gave it. The test's filters may make one raise."""
        __tracebackhide__ = True
        for event in self._warnings.values():
            if isinstance(event, ThreadFailed):
                warnings.warn(
                    pytest.PytestUnhandledThreadExceptionWarning(event.text), stacklevel=4
                )
            else:
                made = _warning(event)
                warnings.warn_explicit(made, type(made), event.file, event.line, event.module)

    def converse(self, text: str, waits: bool) -> str:
        with self._terminal():
            if not self._is_debugging:
                self._is_debugging = True
                # pytest-timeout and pytest's faulthandler cancel their timers on this.
                self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)
                text = f"\n{text}"
            said, _, prompt = text.rpartition("\n") if waits else (text.rstrip("\n"), "", "")
            print(said, end="\n" * bool(said), flush=True)
            if waits and sys.stdin.isatty():
                import readline  # noqa: F401  # gives `input` its history and its editing keys
            try:
                return f"{input(prompt)}\n" if waits else ""
            except EOFError:
                return ""

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        capture = self._config.pluginmanager.getplugin("capturemanager")
        if capture is None:
            yield
            return
        with capture.global_and_fixture_disabled():
            capture.suspend_global_capture(in_=True)
            yield


def _warning(event: Warned) -> Warning:
    """Of the nearest class that gives the same text."""
    for kind in payload.classes_of(event.kind):
        with contextlib.suppress(Exception):
            made = kind.__new__(kind)
            made.args = (event.text,)
            vars(made).update(event.kind.attributes)
            if isinstance(made, Warning) and str(made) == event.text:
                return made
    return Warning(event.text)
