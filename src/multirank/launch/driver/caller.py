"""Calls functions and scripts on ranks. The `torchrun` fixture is this, tied to a test."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from multirank.base.errors import BadCall
from multirank.launch import payload
from multirank.launch.driver.call import Request
from multirank.launch.driver.launcher import Launched, Launcher
from multirank.launch.options import MAX_NPROC
from multirank.launch.protocol import Script, Simulated, Task

T = TypeVar("T")


class Caller:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.devices: set[str] = set()
        self.standins: set[str] = set()
        """These two are of all its calls so far."""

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
        return self._run(nproc, timeout, Task(script(path, argv)))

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
        check_whole("world_size", world_size, 1, 2**20)
        check_whole("rank", rank, 0, world_size - 1)
        task = Task(simulated=Simulated(rank, world_size), modules=self._modules())
        value: T = self._run(1, timeout, task, payload.dump_call(fn, args, kwargs))[0]
        return value

    def _modules(self) -> dict[str, str]:
        """The name and file of each module that ranks must import as this process did."""
        return {}

    def _run(self, nproc: int, timeout: float | None, task: Task, call: bytes = b"") -> list[Any]:
        __tracebackhide__ = True
        outcome = self._launch(nproc, timeout, task, call).outcome
        if outcome.error is not None:
            raise outcome.error
        return outcome.values

    def _launch(self, nproc: int, timeout: float | None, task: Task, call: bytes) -> Launched:
        __tracebackhide__ = True
        options = self._launcher.options
        check_whole("nproc", nproc, 1, MAX_NPROC * options.nodes)
        seconds = options.timeout if timeout is None else timeout
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise BadCall(f"timeout must be a positive number of seconds, not {timeout!r}")
        return self._send(Request(nproc, seconds, task, call))

    def _send(self, request: Request) -> Launched:
        __tracebackhide__ = True
        launched = self._launcher.launch(request)
        self.devices.add(launched.where.device)
        self.standins |= launched.outcome.standins
        return launched


def script(path: str | os.PathLike[str], argv: Sequence[object]) -> Script:
    __tracebackhide__ = True
    if not (file := Path(path).absolute()).is_file():
        raise BadCall(f"there is no script at {file}")
    return Script(str(file), [*map(str, argv)])


def check_whole(name: str, value: object, least: int, most: int) -> None:
    __tracebackhide__ = True
    if type(value) is not int or not least <= value <= most:
        raise BadCall(f"{name} must be a whole number from {least} to {most}, not {value!r}")
