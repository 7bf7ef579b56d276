"""Which known bugs a failure has the signs of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from multirank.corpus.entries import Entry
from multirank.failure import Failure

_QUOTED = 200


@dataclass(frozen=True)
class Match:
    entry: Entry
    sure: bool
    """False for a message that other faults have too, with no frames to tell them apart."""
    by_frames: bool
    line: str
    """Of the message, from a little before what matched."""

    @property
    def strength(self) -> tuple[bool, bool]:
        return self.sure, self.by_frames


def find(failures: Iterable[Failure], known: Sequence[Entry]) -> list[Match]:
    """The best match for each bug: sure ones first, and otherwise in the order they were met."""
    best: dict[str, Match] = {}
    for failure in failures:
        found = list(_matches(failure, known))
        # Where frames have told which of two bugs a message is from, it is not the other's.
        settled = {match.line for match in found if match.by_frames}
        for match in found:
            earlier = best.get(match.entry.id)
            is_better = earlier is None or match.strength > earlier.strength
            if is_better and (match.by_frames or match.line not in settled):
                best[match.entry.id] = match
    sure = {match.line for match in best.values() if match.sure}
    kept = (match for match in best.values() if match.sure or match.line not in sure)
    return sorted(kept, key=lambda match: not match.sure)


def _matches(failure: Failure, known: Sequence[Entry]) -> Iterator[Match]:
    for entry, sign in [(one, each) for one in known for each in one.signs]:
        found = next(filter(None, (re.search(sign.match, text) for text in failure.errors)), None)
        if found is None:
            continue
        by_frames = bool(sign.where) and any(re.search(sign.where, p) for p in failure.places)
        if by_frames or not sign.where:
            yield Match(entry, sign.sure, by_frames, _line(found))
        elif sign.hints and not failure.places:
            yield Match(entry, False, False, _line(found))


def _line(found: re.Match[str]) -> str:
    """The line in which the match ends, cut from the left, and safe for a terminal."""
    text, end = found.string, found.end()
    before, after = text[:end].rpartition("\n")[2], text[end:].partition("\n")[0]
    line = before + after
    start = max(len(before) - _QUOTED * 3 // 4, 0) if len(line) > _QUOTED else 0
    part = "".join(c if c.isprintable() else " " for c in line[start : start + _QUOTED]).strip()
    return ("... " if start else "") + part + (" ..." if start + _QUOTED < len(line) else "")
