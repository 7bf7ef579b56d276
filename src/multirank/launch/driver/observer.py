"""Follows a call as it runs, for whoever watches: what ranks print, and their debuggers."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Protocol

from multirank.launch import channel
from multirank.launch.protocol import (
    CallFolder,
    Forwarding,
    Logged,
    Prompt,
    ThreadFailed,
    Typed,
    Warned,
)


class Observer(Protocol):
    """The plugin's `Relay` is one; a command needs none."""

    @property
    def is_live(self) -> bool:
        """Whether `printed` is to be called."""

    def forwarding(self) -> Forwarding: ...

    def printed(self, rank: int, stream: str, line: str) -> None: ...

    def heard(self, rank: int, event: Warned | ThreadFailed | Logged) -> None: ...

    def converse(self, text: str, waits: bool) -> str:
        """Shows what a debugger printed. If it waits, returns the line typed, or "" at the end."""


_TURN = 1.0
"""Seconds that a rank keeps the terminal after a command. Later, it may be waiting for a peer."""


class Prompts:
    """Gives the one terminal to the debuggers of several ranks, in turn."""

    def __init__(self, folder: CallFolder, observer: Observer | None) -> None:
        self._folder = folder
        self._observer = observer
        self._waiting: dict[int, str] = {}
        self._last = 0
        self._turn_ends = 0.0

    def add(self, rank: int, prompt: Prompt) -> None:
        if prompt.waits:
            self._waiting[rank] = prompt.text
        elif prompt.text and self._observer:
            self._observer.converse(prompt.text, waits=False)

    def serve(self) -> bool:
        """Returns whether a debugger was waiting."""
        if not (self._waiting and self._observer):
            return False
        if self._last in self._waiting or time.monotonic() > self._turn_ends:
            rank = self._last if self._last in self._waiting else min(self._waiting)
            line = self._observer.converse(self._waiting.pop(rank), waits=True)
            channel.append(self._folder.of(rank, "replies"), Typed(line))
            self._last, self._turn_ends = rank, time.monotonic() + _TURN
        return True


_AT_ONCE = 2**20
_WHOLE_LINES = re.compile(rb"(?s).*[\r\n]")


class Tail:
    """Follows a file that a rank is printing to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def lines(self, *, last: bool = False) -> list[str]:
        """The new ones. A rank that prints more than a terminal can show has some left out."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if size == self._offset:
            return []
        skipped = max(0, size - self._offset - _AT_ONCE)
        with self._path.open("rb") as file:
            file.seek(self._offset + skipped)
            data = file.read(_AT_ONCE)
        if not last and not skipped:
            data = whole[0] if (whole := _WHOLE_LINES.match(data)) else b""
        self._offset += skipped + len(data)
        lines = [line.decode(errors="replace") for line in data.splitlines()]
        return [f"[... {skipped:,} bytes left out ...]"] * bool(skipped) + lines
