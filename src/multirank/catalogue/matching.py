"""Which known bugs a failure has the signs of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from multirank.base.errors import BadInput
from multirank.base.failure import Failure
from multirank.bugs import entries
from multirank.bugs.entries import Entry
from multirank.catalogue import listing, versions
from multirank.catalogue.versions import Versions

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


def for_failure(failure: Failure | None) -> str:
    """Empty if no known bug fits. A hint must never hide the failure, so this raises nothing."""
    if failure is None or failure.broken:
        return ""
    try:
        sources = {"installed": versions.here()}
        found = ranked(find([failure], list(entries.load().values())), sources)
        return "\n\n".join(as_text(match, sources) for match in found)
    except BadInput:
        return ""


def ranked(found: Iterable[Match], sources: Mapping[str, Versions]) -> list[Match]:
    """Of equally sure matches, those that the first versions at hand do not rule out lead."""
    given = next(filter(None, sources.values()), {})
    return sorted(found, key=lambda m: (not m.sure, versions.have(given, m.entry) is False))


def as_text(match: Match, sources: Mapping[str, Versions]) -> str:
    """Words a match: for `multirank explain`, and as the hint under a failure that a run has met.

    `sources` are versions by where they come from: "in the log" or "installed".
    """
    details = [f"matched: {match.line}"]
    if not match.sure:
        details.append("Other faults give this message too, and there are no frames to tell by.")
    if match.entry.ranges:
        details += [
            f"{source}: {_standing(given, match)}" for source, given in sources.items() if given
        ]
    return ("" if match.sure else "possibly ") + listing.as_text(match.entry, details)


def _standing(given: Versions, match: Match) -> str:
    has = versions.have(given, match.entry)
    if has is None:
        missing = " and ".join(versions.undecided_by(given, match.entry))
        return f"{versions.in_words(given)}; whether it has this bug depends on {missing}"
    if has:
        return f"{versions.in_words(given)}, in this bug's range"
    return f"{versions.in_words(given)}, outside this bug's range"
