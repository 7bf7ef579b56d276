"""Makes `--pdb` stop on the rank that failed, and not in the test that only heard of it."""

from __future__ import annotations

from typing import Any

import pytest

from multirank import chains
from multirank.launch.driver.launcher import Launcher


class PostMortem:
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
