"""Lines up the collectives of all ranks, to say where they part ways or who waits for whom."""

from __future__ import annotations

import collections
import time

from multirank.check.journal import Collective, Ended, Entry
from multirank.oracle.gaps import Gap

_AFTER_AN_END = 1.0
_IN_A_RING = 5.0


class Collectives:
    def __init__(self, ranks: int) -> None:
        self._open: dict[str, dict[int, collections.deque[Collective]]] = {}
        """By group and rank, those that some other rank of the group has yet to make."""
        self._last: dict[int, Entry] = {}
        self._ranks = ranks
        self._heard = time.monotonic()
        self._parted: dict[int, Collective] = {}
        self._ended: set[int] = set()

    def add(self, rank: int, entry: Entry) -> None:
        self._heard, self._last[rank] = time.monotonic(), entry
        if isinstance(entry, Ended):
            self._ended.add(rank)
        if not isinstance(entry, Collective) or self._parted:
            return
        queues = self._open.setdefault(entry.group, {r: collections.deque() for r in entry.ranks})
        queues[rank].append(entry)
        firsts = {rank: queue[0] for rank, queue in queues.items() if queue}
        if len({_signature(first) for first in firsts.values()}) > 1:
            self._parted = firsts
        elif len(firsts) == len(queues):
            for queue in queues.values():
                queue.popleft()

    def waits(self) -> dict[int, tuple[Collective, list[int]]]:
        """Each rank's oldest collective that is still open, and the ranks that have not made it."""
        return {
            rank: (queue[0], [other for other in queues if not queues[other]])
            for queues in self._open.values()
            for rank, queue in queues.items()
            if queue and (queue[0].name != "send" or self._last[rank] is queue[-1])
        }

    def hang(self, *, is_over: bool = False) -> Gap | None:
        """Only where waiting longer could not help."""
        if self._parted:
            reason = "a collective in a branch, or in a loop, that not every rank takes alike"
            return _gap("the ranks make different collectives", self._parted, reason)
        quiet, waits = time.monotonic() - self._heard, self.waits()
        stuck = {rank: wait for rank, (wait, _) in waits.items()}
        left = sorted({r for _, missing in waits.values() for r in missing} & self._ended)
        if left and (is_over or quiet > _AFTER_AN_END):
            reason = "it ran out of batches first, stopped early, or skipped a collective"
            text = f"rank {left[0]} has left the script, and others wait for it"
            return _gap(text, stuck, reason)
        in_one = {rank for rank in stuck if isinstance(self._last[rank], Collective)}
        if in_one and len(in_one | self._ended) == self._ranks and quiet > _IN_A_RING:
            reason = "they use their process groups, or send and receive, in different orders"
            return _gap("every rank waits for another", stuck, reason)
        return None


def describe(rank: int, collective: Collective) -> str:
    size = f" of {collective.size}" if collective.size else ""
    return f"rank {rank} is in {collective.name}{size}, at {collective.line}"


def _signature(collective: Collective) -> tuple[str, str]:
    is_message = collective.name in ("send", "recv")
    return ("", "") if is_message else (collective.name, collective.size)


def _gap(headline: str, where: dict[int, Collective], reason: str) -> Gap:
    lines = [f"  {describe(rank, collective)}" for rank, collective in sorted(where.items())]
    text = "\n".join([f"{headline}, so the job hangs or crashes:", *lines])
    return Gap(0, "collective", "the ranks", float("inf"), allowed=0, text=text, reason=reason)
