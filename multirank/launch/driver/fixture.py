"""The object that a test gets as `torchrun`."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from multirank.errors import BadCall
from multirank.launch import payload
from multirank.launch.driver import checking
from multirank.launch.driver.call import Request
from multirank.launch.driver.launcher import Launched, Launcher
from multirank.launch.driver.relay import Relay
from multirank.launch.gpus.placement import Placement
from multirank.launch.options import MAX_NPROC
from multirank.launch.protocol import Simulated, Task
from multirank.oracle.checked import Checked
from multirank.oracle.gaps import Measured

T = TypeVar("T")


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


class Torchrun:
    stays_in_pytest = True
    """A `unittest.TestCase` that holds this goes to the ranks without it."""

    def __init__(self, launcher: Launcher, owner: pytest.Item | pytest.Session) -> None:
        self._launcher = launcher
        self._owner = owner
        if isinstance(owner, pytest.Item):
            owner.stash.setdefault(LAUNCHES, [])

    @property
    def _item(self) -> pytest.Item:
        return self._owner if isinstance(self._owner, pytest.Item) else self._owner.stash[RUNNING]

    def __repr__(self) -> str:
        return "<torchrun>"

    @property
    def nproc(self) -> int:
        """The width for a test that can take any number of ranks: `--multirank-nproc`."""
        return self._launcher.options.nproc

    def __call__(
        self,
        fn: Callable[..., T],
        /,
        *args: Any,
        nproc: int = 2,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> list[T]:
        """Calls `fn` on `nproc` fresh ranks, and returns their return values in rank order."""
        __tracebackhide__ = True
        call = payload.dump_call(fn, args, kwargs)
        return self._run(nproc, timeout, Task(modules=self._modules()), call)

    def script(
        self,
        path: str | os.PathLike[str],
        *argv: object,
        nproc: int = 2,
        timeout: float | None = None,
    ) -> list[str]:
        """Runs a script that sets up its own process group, and returns each rank's stdout."""
        __tracebackhide__ = True
        return self._run(nproc, timeout, Task(checking.script(path, argv)))

    def check(
        self,
        target: checking.Target,
        /,
        *args: Any,
        nproc: int = 2,
        steps: int = 3,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Checked:
        """Compares the first `steps` optimizer steps of a function or a script with one process.

        Raises `Mismatch` if they differ, and `NotChecked` if the run cannot be followed.
        """
        __tracebackhide__ = True
        _check_whole("steps", steps, 1, 10**6)
        script, call = checking.target(target, args, kwargs)
        task = Task(script, steps, modules=self._modules())
        return checking.conclude(self._launch(nproc, timeout, task, call), steps)

    def simulate(
        self,
        fn: Callable[..., T],
        /,
        *args: Any,
        world_size: int,
        rank: int = 0,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> T:
        """Calls `fn` as one rank of a large job, on torch's fake process group.

        Shapes and errors are real; numbers that passed through a collective are not.
        """
        __tracebackhide__ = True
        _check_whole("world_size", world_size, 1, 2**20)
        _check_whole("rank", rank, 0, world_size - 1)
        task = Task(simulated=Simulated(rank, world_size), modules=self._modules())
        value: T = self._run(1, timeout, task, payload.dump_call(fn, args, kwargs))[0]
        return value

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

    def _run(self, nproc: int, timeout: float | None, task: Task, call: bytes = b"") -> list[Any]:
        __tracebackhide__ = True
        outcome = self._launch(nproc, timeout, task, call).outcome
        if outcome.error is not None:
            raise outcome.error
        return outcome.values

    def _launch(self, nproc: int, timeout: float | None, task: Task, call: bytes) -> Launched:
        __tracebackhide__ = True
        options, item = self._launcher.options, self._item
        _check_whole("nproc", nproc, 1, MAX_NPROC * options.nodes)
        seconds = options.timeout if timeout is None else timeout
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise BadCall(f"timeout must be a positive number of seconds, not {timeout!r}")
        launches, relay = item.stash.setdefault(LAUNCHES, []), Relay(item.config)
        logs = options.logs and _log_folder(options.logs, item, len(launches) + 1)
        launched = self._launcher.launch(Request(nproc, seconds, task, call, logs, relay))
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


def _log_folder(root: Path, item: pytest.Item, call: int) -> Path:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", item.name).strip("-")[:120]
    unique = hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]
    return root / f"{readable}-{unique}" / f"call{call}"


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    __tracebackhide__ = True
    if type(value) is not int or not least <= value <= most:
        raise BadCall(f"{name} must be a whole number from {least} to {most}, not {value!r}")
