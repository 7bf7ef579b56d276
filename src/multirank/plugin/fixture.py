"""The object that a test gets as `torchrun`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
import shlex
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from multirank.check import answer
from multirank.check.checked import Checked
from multirank.check.choices import Choices, Target, script_or_call
from multirank.launch.driver.call import Request
from multirank.launch.driver.caller import Caller
from multirank.launch.driver.launcher import Launched, Launcher
from multirank.launch.gpus.placement import Placement
from multirank.launch.protocol import Task
from multirank.oracle.gaps import Measured
from multirank.plugin.relay import Relay


@dataclass(frozen=True)
class Launch:
    """Where and how one call ran."""

    where: Placement
    mode: str
    standins: set[str]
    measured: list[Measured]
    """What the oracle measured, if that is what the ranks returned."""
    reruns: int


LAUNCHES = pytest.StashKey[list[Launch]]()
RUNNING = pytest.StashKey[pytest.Item]()
"""On the session: the test that is being set up, run or torn down."""


class Torchrun(Caller):
    stays_in_pytest = True
    """A `unittest.TestCase` that holds this goes to the ranks without it."""

    def __init__(self, launcher: Launcher, owner: pytest.Item | pytest.Session) -> None:
        super().__init__(launcher)
        self._owner = owner
        if isinstance(owner, pytest.Item):
            owner.stash.setdefault(LAUNCHES, [])

    @property
    def _item(self) -> pytest.Item:
        return self._owner if isinstance(self._owner, pytest.Item) else self._owner.stash[RUNNING]

    def __repr__(self) -> str:
        return "<torchrun>"

    def check(
        self,
        target: Target,
        /,
        *args: Any,
        nproc: int = 2,
        steps: int = 3,
        timeout: float | None = None,
        watch: float = Choices.watch,
        allow: str | Sequence[str] = (),
        expect: str | Sequence[str] = (),
        resume: bool = False,
        resume_args: str | Sequence[str] = (),
        resume_nproc: int | None = None,
        plain_cpu: bool = False,
        write_in_place: bool = False,
        **kwargs: Any,
    ) -> Checked:
        """Compares the first `steps` optimizer steps of a function or a script with one process.

        Raises `Mismatch` if they differ, and `NotChecked` if the run cannot be followed.
        """
        __tracebackhide__ = True
        options = self._launcher.options
        choices = Choices(
            nproc,
            steps,
            options.timeout if timeout is None else timeout,
            watch,
            _words(allow),
            _words(expect),
            resume or bool(resume_args or resume_nproc),
            _words(resume_args),
            resume_nproc,
            plain_cpu,
            write_in_place,
        )
        choices.validate(options.nodes)
        script, call = script_or_call(target, args, kwargs)
        task = Task(script, modules=self._modules())
        return answer.Check(self._send, options, task, call, choices).run()

    def _modules(self) -> dict[str, str]:
        """The name and file of each module whose assertions pytest rewrote, and of the test's."""
        found = {}
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType:  # asking a lazy module for anything would load it
                loader = vars(module).get("__loader__")
                if type(loader).__name__ == "AssertionRewritingHook" and module.__file__:
                    found[name] = module.__file__
        own = getattr(self._item, "module", None)
        return found | ({own.__name__: own.__file__} if own else {})

    def _send(self, request: Request) -> Launched:
        __tracebackhide__ = True
        root, item = self._launcher.options.logs, self._item
        launches, relay = item.stash.setdefault(LAUNCHES, []), Relay(item.config)
        logs = root and _log_folder(root, item, len(launches) + 1)
        launched = super()._send(dataclasses.replace(request, logs=logs, observer=relay))
        outcome = launched.outcome
        measured = [value for value in outcome.values if isinstance(value, Measured)]
        launches.append(
            Launch(launched.where, launched.mode, outcome.standins, measured, launched.reruns)
        )
        for rank, stream, text in () if relay.is_live else outcome.printed:
            item.add_report_section("call", f"{stream} of rank {rank}", text)
        # A warning that the test's filters raise must not hide a rank's own failure.
        with contextlib.suppress(*[Warning] * (outcome.error is not None)):
            relay.warn()
        return launched


def _words(given: str | Sequence[str]) -> list[str]:
    return shlex.split(given) if isinstance(given, str) else [*map(str, given)]


def _log_folder(root: Path, item: pytest.Item, call: int) -> Path:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", item.name).strip("-")[:120]
    unique = hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]
    return root / f"{readable}-{unique}" / f"call{call}"
