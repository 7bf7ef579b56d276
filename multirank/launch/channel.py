"""How pytest, parents and ranks talk: lines of JSON appended to files in a private folder.

Files outlive a writer that crashes, need no port, and work across machines that share the folder.
On one machine a named pipe, the bell, wakes the reader at once; without one the reader polls.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = dict[str, Any]
TICK = 0.1
"""The longest that any process waits before it looks around again, in seconds."""


@dataclass(frozen=True)
class JobFolder:
    """The names of a job's files."""

    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "job.json"

    @property
    def log(self) -> Path:
        return self.path / "torchrun.log"

    @property
    def orders(self) -> Path:
        return self.path / "orders"

    def events(self, source: int | str) -> Path:
        return self.path / f"events-{source}"

    def bell(self, listener: int | str) -> Path:
        return self.path / f"bell-{listener}"

    def call(self, number: int) -> CallFolder:
        return CallFolder(self.path / f"call-{number}")

    def tell(self, source: int | str, event: str, **fields: Any) -> None:
        """Sends an event to pytest."""
        append(self.events(source), {"event": event, **fields})
        ring(self.bell("pytest"))


@dataclass(frozen=True)
class CallFolder:
    """The names of one call's files."""

    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "call.json"

    @property
    def payload(self) -> Path:
        return self.path / "payload"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def of(self, rank: int, kind: str) -> Path:
        """`kind` is stdout, stderr, stack, result or failure."""
        return self.path / f"rank{rank}.{kind}"


def append(path: Path, message: Message) -> None:
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps(message).encode() + b"\n")


def ring(bell: Path) -> None:
    # No bell, no listener or a full pipe: the listener looks again within a tick anyway.
    with contextlib.suppress(OSError):
        descriptor = os.open(bell, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


def listen(bell: Path) -> list[int]:
    """Descriptors to `wait` on: none where the job has no bells."""
    return [os.open(bell, os.O_RDWR | os.O_NONBLOCK)] if bell.exists() else []


def wait(descriptors: Sequence[int], seconds: float = TICK) -> None:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    for descriptor, _ in poll.poll(max(seconds, 0) * 1000):
        with contextlib.suppress(BlockingIOError):
            os.read(descriptor, 65536)


class Reader:
    """Gives each whole line of a file once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Message]:
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]
