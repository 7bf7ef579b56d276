"""What a `known_bug` marker tells the catalogue. None of it changes a verdict."""

from __future__ import annotations

import contextlib
import datetime
from dataclasses import dataclass

from multirank.bugs import patterns, recipes

UPSTREAM = {
    "open": "open",
    "fixed": "fixed",
    "by design": "by design",
    "feature request": "a feature request",
    "closed": "closed",
    "unreported": "unreported",
    "unknown": "unknown",
}
"""What upstream says of a report, and how that is worded."""
NO_DEFECT = ("by design", "feature request")


@dataclass(frozen=True)
class Upstream:
    state: str = "unknown"
    read: str = ""
    """The day on which the thread was read, or looked for."""
    note: str = ""


@dataclass(frozen=True)
class Sign:
    """How a bug shows in a job's log. Both patterns are as a marker's."""

    match: str
    where: str = ""
    """Given for a message that other faults have too."""
    hints: bool = True
    """Whether such a message, without its frames, is still worth a "possibly"."""
    sure: bool = True
    """False where other faults give the same message from the same frames."""


@dataclass(frozen=True)
class Facts:
    needs: recipes.Needs = ()
    provided: str = ""
    """What else it takes, where no word says it."""
    upstream: Upstream | None = None
    in_logs: tuple[Sign, ...] | None = None
    """None where the marker's own signature serves."""


def parse(
    needs: object = "", provided: object = "", upstream: object = None, in_logs: object = None
) -> Facts:
    """Raises ValueError, with the cause."""
    if not isinstance(needs, str) or not isinstance(provided, str):
        raise ValueError(f"needs and provided must be text, not {needs!r} and {provided!r}")
    try:
        ingredients = recipes.parse_needs(needs)
    except ValueError as error:
        raise ValueError(f"needs: {error}") from None
    return Facts(
        ingredients,
        provided,
        None if upstream is None else _upstream(upstream),
        None if in_logs is None else _signs(in_logs),
    )


def _upstream(value: object) -> Upstream:
    texts = value if isinstance(value, tuple | list) else ()
    if len(texts) in (2, 3) and all(isinstance(t, str) for t in texts) and texts[0] in UPSTREAM:
        with contextlib.suppress(ValueError):
            day = datetime.date.fromisoformat(texts[1])
            return Upstream(texts[0], day.isoformat(), *texts[2:])
    raise ValueError(
        f"upstream must be a state, the day read as YYYY-MM-DD, and perhaps a note, not {value!r}. "
        f"The states are: {', '.join(UPSTREAM)}"
    )


def _signs(value: object) -> tuple[Sign, ...]:
    return tuple(map(_sign, value if isinstance(value, list | tuple) else [value]))


def _sign(value: object) -> Sign:
    """A `match` that is left out is the marker's own, and so is a `where`."""
    if not isinstance(value, dict) or not set(value) <= {"match", "where", "hints", "sure"}:
        raise ValueError(
            f"in_logs must be a dict of any of match, where, hints and sure, or a list of them, "
            f"not {value!r}"
        )
    return Sign(
        patterns.of_error("in_logs: match", value["match"]).pattern if "match" in value else "",
        patterns.of_place("in_logs: where", value["where"]).pattern if "where" in value else "",
        bool(value.get("hints", True)),
        bool(value.get("sure", True)),
    )
