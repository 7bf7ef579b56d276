"""How messages travel: as lines of JSON, appended to files in a private folder.

Files outlive a writer that crashes, need no port, and work across machines that share the folder.
On one machine a named pipe wakes the reader at once; without one the reader polls.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from multirank.launch.protocol import Envelope, Event, JobFolder, Message

M = TypeVar("M", bound=Message)
TICK = 0.1
"""The longest that any process waits before it looks around again, in seconds."""


def append(path: Path, message: Message) -> None:
    # Python's own JSON, unlike msgspec's, keeps NaN, and the surrogates of undecodable names.
    line = json.dumps(msgspec.to_builtins(message))
    with path.open("ab", buffering=0) as file:
        # The first newline ends the line of a writer that was killed in the middle of it.
        file.write(f"\n{line}\n".encode())


def load(path: Path, kind: type[M]) -> M:
    return msgspec.convert(json.loads(path.read_bytes()), kind)


def tell(folder: JobFolder, source: int | str, event: Event, call: int = 0) -> None:
    append(folder.events(source), Envelope(call, event))
    wake(folder.wakeup_pipe("driver"))


def wake(wakeup_pipe: Path) -> None:
    # No pipe, no listener or a full pipe: the listener looks again within a tick anyway.
    with contextlib.suppress(OSError):
        descriptor = os.open(wakeup_pipe, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


def listen(wakeup_pipe: Path) -> list[int]:
    """Descriptors to `wait` on: none where the job has no pipes."""
    return [os.open(wakeup_pipe, os.O_RDWR | os.O_NONBLOCK)] if wakeup_pipe.exists() else []


def wait(descriptors: Sequence[int], seconds: float = TICK) -> None:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    for descriptor, _ in poll.poll(max(seconds, 0) * 1000):
        with contextlib.suppress(BlockingIOError):
            os.read(descriptor, 65536)


class Reader(Generic[M]):
    """Gives each whole message of a file once."""

    def __init__(self, path: Path, kind: Any) -> None:
        self._path = path
        self._kind = kind
        self._offset = 0

    def read(self) -> list[M]:
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        messages = []
        for line in whole.splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # empty, or cut short
                messages.append(msgspec.convert(json.loads(line), self._kind))
        return messages
