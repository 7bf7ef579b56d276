"""Which known bugs an error has the signs of. page/matching.js applies the same signs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from multirank.base.errors import BadInput
from multirank.base.failure import Failure
from multirank.bugs import entries, logs
from multirank.bugs.entries import Entry
from multirank.bugs.logs import Printed
from multirank.catalogue import listing, versions
from multirank.catalogue.versions import Versions

_QUOTED = 200
_NO_FRAMES = "Other faults give this message too, and the frames that would tell are missing."
_COMMON = "Other faults give this error too: see whether your job has what this bug needs."
_SEVERAL = "Several known bugs give this error."
_OUT_OF_RANGE = "These versions were not seen to have this bug, so it may be another."


@dataclass(frozen=True)
class Match:
    entry: Entry
    line: str
    """Of the message, around what matched."""
    by_frames: bool
    doubt: str = ""
    """Why it is only possibly this bug."""

    @property
    def sure(self) -> bool:
        return not self.doubt


def find(failures: Iterable[Failure], known: Sequence[Entry]) -> list[Match]:
    """For failures that have just happened, and so on the installed versions."""
    found, on = [], versions.here()
    for failure in failures:
        places = [logs.in_library(at) if "/" in at else at for at in failure.places]
        found += _of_error(failure.errors, places, bool(places), known, on)
    return best(found, on)


def in_print(printed: Printed, known: Sequence[Entry], on: Versions) -> list[Match]:
    frames = [(logs.in_library(file), function) for file, function in printed.frames]
    places = [place for frame in frames if frame[0] for place in frame]
    return _of_error([printed.text], places, printed.is_whole and bool(frames), known, on)


def best(found: Iterable[Match], on: Versions) -> list[Match]:
    """One for each bug: the sure ones, then those that these versions do not rule out."""
    kept: dict[str, Match] = {}
    for match in sorted(found, key=lambda m: (not m.sure, _is_out(m.entry, on), not m.by_frames)):
        kept.setdefault(match.entry.id, match)
    return list(kept.values())


def _of_error(
    messages: Sequence[str],
    places: Sequence[str],
    is_whole: bool,
    known: Sequence[Entry],
    on: Versions,
) -> list[Match]:
    # Terminals and trackers break lines where they like.
    texts = [" ".join(message.split()) for message in messages]
    found = [
        replace(match, doubt=_OUT_OF_RANGE) if _is_out(match.entry, on) else match
        for match in _signs_in(texts, places, is_whole, known)
    ]
    sure = [match for match in found if match.sure]
    sure = [match for match in sure if match.by_frames] or sure
    if len({match.entry.id for match in sure}) > 1:
        return [replace(match, doubt=_SEVERAL) for match in sure]
    return sure or found


def _signs_in(
    texts: Sequence[str], places: Sequence[str], is_whole: bool, known: Sequence[Entry]
) -> Iterator[Match]:
    for entry, sign in [(one, each) for one in known for each in one.signs]:
        found = next(filter(None, (re.search(sign.match, text) for text in texts)), None)
        if found is None:
            continue
        by_frames = bool(sign.where) and any(re.search(sign.where, at) for at in places)
        if by_frames or not sign.where:
            yield Match(entry, _around(found), by_frames, "" if sign.sure else _COMMON)
        elif sign.hints and not is_whole:
            yield Match(entry, _around(found), False, _NO_FRAMES)


def _is_out(entry: Entry, on: Versions) -> bool:
    return bool(on) and versions.have(on, entry) is False


def _around(found: re.Match[str]) -> str:
    """From the name of its exception, if that is near."""
    text, end = found.string, found.end()
    starts = [one.start() for one in re.finditer(logs.RAISED, text[:end])]
    start = max(starts[-1] if starts else 0, end - _QUOTED * 3 // 4)
    return "... " * (start not in (0, *starts)) + quoted(text[start:])


def quoted(text: str) -> str:
    """Short, and safe for a terminal."""
    part = "".join(c if c.isprintable() else " " for c in text[:_QUOTED]).strip()
    return part + " ..." * (len(text) > _QUOTED)


def for_failure(failure: Failure | None) -> str:
    """Empty if no known bug fits. A hint must never hide the failure, so this raises nothing."""
    if failure is None or failure.broken:
        return ""
    try:
        found = find([failure], list(entries.load().values()))
        return "\n\n".join(as_text(match, {"installed": versions.here()}) for match in found)
    except BadInput:
        return ""


def as_text(match: Match, sources: Mapping[str, Versions]) -> str:
    """`sources` are versions by where they come from: "in the log" or "installed"."""
    details = [f"matched: {match.line}"]
    if not match.sure:
        details += [match.doubt, f"needs: {listing.needs(match.entry)}"]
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
