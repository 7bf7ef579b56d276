"""Reads the ranks' journals while they run, and says when they have run long enough."""

from __future__ import annotations

import pickle
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from multirank.check import hangs, journal
from multirank.check.checked import Seen
from multirank.check.journal import Arrived, Compared, Ended, Entry, Orders, Paused, Snapshot
from multirank.launch import channel
from multirank.launch.protocol import CallFolder

_BETWEEN_REPORTS = 15.0
_UNTIL_A_SAVE = 60.0


@dataclass
class Follower:
    orders: Orders
    ranks: int
    seconds: float
    """For which later steps are watched."""
    handover: Path
    report: Callable[[str], None]
    """Is told what a long wait is for."""
    on_checkpoint: Callable[[], None] | None = None
    journals: list[list[Entry]] = field(default_factory=list)
    seen: list[Seen] = field(default_factory=list)

    def begin(self, folder: CallFolder) -> None:
        self._folder = folder
        self._readers = [journal.reader(folder, rank) for rank in range(self.ranks)]
        self.journals = [[] for _ in range(self.ranks)]
        self.collectives = hangs.Collectives(self.ranks)
        self._at: dict[type, dict[int, float]] = {Compared: {}, Ended: {}, Paused: {}}
        self._snapshots = 0
        self._reported = time.monotonic()
        channel.append(journal.orders(folder), self.orders)
        shutil.copytree(self.handover, journal.handover(folder))

    def has_seen_enough(self) -> bool:
        self._read()
        now, compared = time.monotonic(), self._at[Ended] | self._at[Compared]
        if len(self._at[Paused]) == self.ranks and self.on_checkpoint:
            self.on_checkpoint()
            self.on_checkpoint = None
            journal.copied(self._folder).touch()
        if now - self._reported > _BETWEEN_REPORTS:
            self._reported = now
            self.report(self._wait())
        if self.collectives.hang():
            return True
        if len(compared) < self.ranks:
            return False
        spent = now - max(compared.values())
        if self.orders.resume and self._snapshots < self.orders.steps:
            return self.on_checkpoint is not None and spent > max(self.seconds, _UNTIL_A_SAVE)
        return spent >= self.seconds

    def end(self) -> None:
        self._read()
        paths = [self._folder.of(rank, "seen") for rank in range(self.ranks)]
        self.seen = [pickle.loads(p.read_bytes()) if p.exists() else Seen("fp32") for p in paths]
        if not self.orders.is_witness:
            shutil.copytree(journal.handover(self._folder), self.handover, dirs_exist_ok=True)

    @property
    def has_ended(self) -> bool:
        return len(self._at[Ended]) == self.ranks

    def _read(self) -> None:
        for rank, reader in enumerate(self._readers):
            for entry in reader.read():
                self.journals[rank].append(entry)
                self.collectives.add(rank, entry)
                self._at.get(type(entry), {})[rank] = time.monotonic()
                self._snapshots += isinstance(entry, Snapshot) and rank == 0
                if isinstance(entry, journal.Stepped) and rank not in self._at[Compared]:
                    self._reported = time.monotonic()

    def _wait(self) -> str:
        for rank, (collective, missing) in self.collectives.waits().items():
            return f"{hangs.describe(rank, collective)}, and waits for rank {missing[0]}"
        if self.on_checkpoint and self._at[Compared]:
            return "waiting for the script to save a checkpoint"
        lasts = [own[-1] for own in self.journals if own]
        if arrived := [last for last in lasts if isinstance(last, Arrived)]:
            doing = "comparing" if len(arrived) == self.ranks else "waiting for all ranks to reach"
            return f"{doing} the step at {arrived[0].line}"
        return "waiting for the script's next optimizer step"
