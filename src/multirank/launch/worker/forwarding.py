"""Sends pytest what it would catch around a test: warnings, log records, threads' exceptions."""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from multirank.launch import payload, protocol
from multirank.launch.protocol import Coverage, Event

MOST = 10_000
"""Of one rank's warnings and records. A loop that logs must not fill the disk."""


class Forwarder:
    def __init__(self, tell: Callable[[Event], None], log_levels: Mapping[str, int]) -> None:
        self._tell = tell
        self._log_levels = log_levels
        self._opened_by_the_test: set[logging.Logger] = set()
        self._sent = 0

    def install(self) -> None:
        warnings.simplefilter("default")  # the test's own filters are applied in pytest
        warnings.showwarning = self._warned
        threading.excepthook = self._thread_failed
        self._set_levels()
        # Not a handler on the root, which would switch off a script's `logging.basicConfig`.
        call_handlers = logging.Logger.callHandlers

        def and_forward(logger: logging.Logger, record: logging.LogRecord) -> None:
            call_handlers(logger, record)
            if self._reaches_pytest(logger):
                self._send(_logged(record))

        logging.Logger.callHandlers = and_forward  # type: ignore[method-assign,assignment]

    def _set_levels(self) -> None:
        """A level that the rank has of its own, as from TORCH_LOGS, is never raised."""
        for name, level in sorted(self._log_levels.items()):
            logger = logging.getLogger(name)
            if name and level < logger.getEffectiveLevel():
                self._opened_by_the_test.add(logger)
            logger.setLevel(min(level, logger.level) if name and logger.level else level)

    def _reaches_pytest(self, logger: logging.Logger) -> bool:
        """torch's and transformers' loggers keep their records to themselves, unless asked."""
        while logger.parent and logger.propagate and logger not in self._opened_by_the_test:
            logger = logger.parent
        return logger.parent is None or logger in self._opened_by_the_test

    def _send(self, event: Event) -> None:
        self._sent += 1
        if self._sent <= MOST:
            self._tell(event)
        elif self._sent == MOST + 1:
            text = f"multirank: a rank's warnings and records after the first {MOST:,} are left out"
            self._tell(protocol.Warned(payload.kind_of(UserWarning()), text, __file__, 0, __name__))

    def _warned(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        scope = next((f.f_globals for f in frames if f.f_code.co_filename == filename), {})
        kind = payload.kind_of(message if isinstance(message, Warning) else category())
        module = str(scope.get("__name__", filename))
        self._send(protocol.Warned(kind, str(message), filename, lineno, module))

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(failure)
        if failure.exc_type is not SystemExit:
            name = failure.thread.name if failure.thread else "<unknown>"
            lines = traceback.format_exception(*failure[:3])
            self._send(protocol.ThreadFailed(f"Exception in thread {name}\n\n{''.join(lines)}"))


def _logged(record: logging.LogRecord) -> protocol.Logged:
    try:
        message = record.getMessage()
    except Exception:  # logging itself reports arguments that do not fit, and goes on
        message = f"{record.msg} % {record.args!r}"
    text = record.exc_info and logging.Formatter().formatException(record.exc_info)
    fields = {"msg": message, "args": None, "exc_info": None, "exc_text": text or None}
    return protocol.Logged(payload.plain(vars(record) | fields))


class Measurer:
    """Measures a rank's coverage into a file of its own, for pytest-cov to combine."""

    def __init__(self) -> None:
        self._coverage: Any = None

    def start(self, spec: Coverage) -> None:
        import coverage

        here = os.getcwd()
        os.chdir(spec.folder)
        measuring = coverage.Coverage(config_file=spec.config_file or False, data_suffix=True)
        for name, value in spec.options.items():
            measuring.set_option(name, value)
        # A rank need not run everything that is measured.
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        measuring.set_option("run:disable_warnings", quiet)
        measuring.start()
        os.chdir(here)
        self._coverage = measuring

    def save(self) -> None:
        if self._coverage is not None:
            measuring, self._coverage = self._coverage, None
            measuring.stop()
            measuring.save()
