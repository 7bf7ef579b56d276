"""Whoever follows a call as it runs. `relay.Relay` is pytest's; a command needs none."""

from __future__ import annotations

from typing import Protocol

from multirank.launch.protocol import Habits, Logged, ThreadFailed, Warned


class Audience(Protocol):
    @property
    def is_live(self) -> bool:
        """Whether `printed` is to be called."""

    def habits(self) -> Habits: ...

    def printed(self, rank: int, stream: str, line: str) -> None: ...

    def heard(self, rank: int, event: Warned | ThreadFailed | Logged) -> None: ...

    def converse(self, text: str, waits: bool) -> str:
        """Shows what a debugger printed. If it waits, returns the line typed, or "" at the end."""
