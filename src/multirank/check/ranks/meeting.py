"""Makes sure that all ranks are at the same place, before the check uses a collective of its own.

They meet through their journals. A rank that waits for this one in the script, or has left it,
will never come, and then the script goes on as if there were no check.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable

from multirank.check import journal
from multirank.check.journal import Arrived, Collective, Ended, Entry, Saved
from multirank.check.ranks import lines
from multirank.launch.protocol import CallFolder

_AFTER_A_COLLECTIVE = 1.0
_WITH_NO_SIGN = 180.0


class Meetings:
    def __init__(self, folder: CallFolder, write: Callable[[Entry], None], made: Counter[str]):
        self._folder, self._write, self._made = folder, write, made
        self._rank, ranks = int(os.environ["RANK"]), range(int(os.environ["WORLD_SIZE"]))
        self._readers = [journal.reader(folder, rank) for rank in ranks]
        self._theirs = [Counter[str]() for _ in ranks]
        self._arrived: dict[int, Arrived] = {}
        self._has_left = False
        self._held = 0
        self.saves: list[Saved] = []
        """Of any rank, up to the last meeting."""

    def was_missed(self) -> bool:
        return any(self._outcome(number) == "missed" for number in (self._held, self._held + 1))

    def hold(self, purpose: str) -> bool:
        """All ranks get the same answer."""
        if self.was_missed():
            return False
        self._held += 1
        self._write(Arrived(self._held, purpose, lines.here()))
        began = sound_at = time.monotonic()
        while not self._outcome(self._held):
            self._read()
            now, there = time.monotonic(), [*self._arrived.values()]
            there = [one for one in there if one.meeting == self._held]
            if not any(count > self._made[g] for own in self._theirs for g, count in own.items()):
                sound_at = now
            if len(there) == len(self._readers):
                is_alike = sound_at == now and all(one.purpose == purpose for one in there)
                self._decide("met" if is_alike and self._has_caught_up() else "missed")
            elif (
                self._has_left
                or now - sound_at > _AFTER_A_COLLECTIVE
                or now - began > _WITH_NO_SIGN
            ):
                self._decide("missed")
            else:
                time.sleep(min(0.02, 0.0005 + (now - began) / 20))
        self._read()
        return self._outcome(self._held) == "met"

    def _has_caught_up(self) -> bool:
        return all(count == self._made[g] for own in self._theirs for g, count in own.items())

    def _read(self) -> None:
        for rank, reader in enumerate(self._readers):
            for entry in reader.read():
                if isinstance(entry, Collective):
                    if self._rank in entry.ranks and entry.name != "send":
                        self._theirs[rank][entry.group] += 1
                elif isinstance(entry, Arrived):
                    self._arrived[rank] = entry
                elif isinstance(entry, Saved):
                    self.saves.append(entry)
                self._has_left |= isinstance(entry, Ended)

    def _outcome(self, number: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(self._folder.path / f"meeting-{number}")
        return ""

    def _decide(self, outcome: str) -> None:
        with contextlib.suppress(FileExistsError):  # the first to decide does so for all
            os.symlink(outcome, self._folder.path / f"meeting-{self._held}")
