"""Words a match: for `multirank explain`, and as the hint under a failure that a run has met."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from multirank.corpus import catalogue, listing, matching, versions
from multirank.corpus.matching import Match
from multirank.corpus.versions import Versions
from multirank.errors import BadInput
from multirank.failure import Failure


def for_failure(failure: Failure | None) -> str:
    """Empty if no known bug fits. A hint must never hide the failure, so this raises nothing."""
    if failure is None or failure.broken:
        return ""
    try:
        sources = {"installed": versions.here()}
        found = ranked(matching.find([failure], list(catalogue.load().values())), sources)
        return "\n\n".join(as_text(match, sources) for match in found)
    except BadInput:
        return ""


def ranked(found: Iterable[Match], sources: Mapping[str, Versions]) -> list[Match]:
    """Of equally sure matches, those that the first versions at hand do not rule out lead."""
    given = next(filter(None, sources.values()), {})
    return sorted(found, key=lambda m: (not m.sure, versions.have(given, m.entry) is False))


def as_text(match: Match, sources: Mapping[str, Versions]) -> str:
    """`sources` are versions by where they come from: "in the log" or "installed"."""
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
