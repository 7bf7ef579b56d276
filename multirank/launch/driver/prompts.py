"""Gives the one terminal to the debuggers of several ranks, in turn."""

from __future__ import annotations

import time

from multirank.launch import channel
from multirank.launch.driver.audience import Audience
from multirank.launch.protocol import CallFolder, Prompt, Typed

_TURN = 1.0
"""Seconds that a rank keeps the terminal after a command. Later, it may be waiting for a peer."""


class Prompts:
    def __init__(self, folder: CallFolder, audience: Audience | None) -> None:
        self._folder = folder
        self._audience = audience
        self._waiting: dict[int, str] = {}
        self._last = 0
        self._turn_ends = 0.0

    def add(self, rank: int, prompt: Prompt) -> None:
        if prompt.waits:
            self._waiting[rank] = prompt.text
        elif prompt.text and self._audience:
            self._audience.converse(prompt.text, waits=False)

    def serve(self) -> bool:
        """Returns whether a debugger was waiting."""
        if not (self._waiting and self._audience):
            return False
        if self._last in self._waiting or time.monotonic() > self._turn_ends:
            rank = self._last if self._last in self._waiting else min(self._waiting)
            line = self._audience.converse(self._waiting.pop(rank), waits=True)
            channel.append(self._folder.of(rank, "replies"), Typed(line))
            self._last, self._turn_ends = rank, time.monotonic() + _TURN
        return True
