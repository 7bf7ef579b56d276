"""The object that a test gets as `torchrun`."""

from __future__ import annotations

import hashlib
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pytest

from multirank.errors import BadCall
from multirank.launch import checking, imports, payload
from multirank.launch.call import Request
from multirank.launch.channel import Message
from multirank.launch.launcher import Launched, Launcher
from multirank.launch.settings import MAX_NPROC
from multirank.oracle.checked import Checked

T = TypeVar("T")

LAUNCHES = pytest.StashKey[list[dict[str, Any]]]()
"""Where and how each call of a test ran, by the names that its record has for that."""
GAPS = pytest.StashKey[dict[str, list[float]]]()
"""What a test wants kept as the `gaps` of its record."""


class Torchrun:
    def __init__(self, launcher: Launcher, item: pytest.Item) -> None:
        self._launcher = launcher
        self._item = item
        self._launches = item.stash[LAUNCHES] = []

    def __repr__(self) -> str:
        return "<torchrun>"

    @property
    def nproc(self) -> int:
        """The width for a test that can take any number of ranks: `--multirank-nproc`."""
        return self._launcher.settings.nproc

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
        return self._run(nproc, timeout, call, {"modules": self._modules()})

    def script(
        self,
        path: str | os.PathLike[str],
        *argv: object,
        nproc: int = 2,
        timeout: float | None = None,
    ) -> list[str]:
        """Runs a script that sets up its own process group, and returns each rank's stdout."""
        __tracebackhide__ = True
        script = Path(path).absolute()
        if not script.is_file():
            raise BadCall(f"there is no script at {script}")
        return self._run(nproc, timeout, b"", {"script": str(script), "argv": [*map(str, argv)]})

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
        call, spec = checking.call(target, args, kwargs, steps)
        launched = self._launch(nproc, timeout, call, spec | {"modules": self._modules()})
        return checking.conclude(launched, steps)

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
        spec = {
            "modules": self._modules(),
            "simulated_rank": rank,
            "variables": {"RANK": str(rank), "WORLD_SIZE": str(world_size)},
        }
        value: T = self._run(1, timeout, payload.dump_call(fn, args, kwargs), spec)[0]
        return value

    def _modules(self) -> dict[str, str]:
        own = getattr(self._item, "module", None)
        return imports.collected_modules() | ({own.__name__: own.__file__} if own else {})

    def _run(self, nproc: int, timeout: float | None, call: bytes, spec: Message) -> list[Any]:
        __tracebackhide__ = True
        outcome = self._launch(nproc, timeout, call, spec).outcome
        if outcome.error is not None:
            raise outcome.error
        return outcome.values

    def _launch(self, nproc: int, timeout: float | None, call: bytes, spec: Message) -> Launched:
        __tracebackhide__ = True
        settings = self._launcher.settings
        nodes = settings.cluster.nodes if settings.cluster else 1
        _check_whole("nproc", nproc, 1, MAX_NPROC * nodes)
        seconds = settings.timeout if timeout is None else timeout
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise BadCall(f"timeout must be a positive number of seconds, not {timeout!r}")
        launched = self._launcher.launch(Request(nproc, seconds, call, spec, self._logs()))
        self._launches.append(
            {
                "device": launched.device,
                "backend": launched.backend,
                "launch": launched.mode,
                "shared_gpus": False,
                "standins": [],
            }
        )
        for rank, stream, text in launched.outcome.printed:
            self._show(rank, stream, text)
        return launched

    def _logs(self) -> Path | None:
        root = self._launcher.settings.logs
        if root is None:
            return None
        readable = re.sub(r"[^A-Za-z0-9_-]+", "-", self._item.name).strip("-")[:120]
        unique = hashlib.sha256(self._item.nodeid.encode()).hexdigest()[:8]
        return root / f"{readable}-{unique}" / f"call{len(self._launches) + 1}"

    def _show(self, rank: int, stream: str, text: str) -> None:
        if self._item.config.getoption("capture") == "no":
            print(f"\n--- {stream} of rank {rank} ---\n{text}", file=getattr(sys, stream))
        else:
            self._item.add_report_section("call", f"{stream} of rank {rank}", text)


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    __tracebackhide__ = True
    if type(value) is not int or not least <= value <= most:
        raise BadCall(f"{name} must be a whole number from {least} to {most}, not {value!r}")
