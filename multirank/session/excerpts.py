"""What a record keeps of a failure's text. A cut is marked, and never takes the cause."""

from __future__ import annotations

from multirank import output
from multirank.failure import Failure
from multirank.results.text import CUT

_OF_A_REPORT, _OF_THE_START, _OF_THE_CAUSE = 6000, 300, 240
_TRACEBACK = "Traceback (most recent call last)"


def signature(failure: Failure) -> str:
    """One line, which is enough to tell failures apart and to group them."""
    lines = _lines(failure.errors[0])
    start, cause = " ".join(lines[:2])[:_OF_THE_START], _cause(failure)
    if cause not in start:
        return output.shorten(f"{start}{CUT} {cause}")
    return output.shorten(start if start == " ".join(lines) else start + CUT)


def last_line(report: str) -> str:
    """The signature of a failure of which there is only pytest's report."""
    line = report.strip().rpartition("\n")[2]
    return output.shorten(line if len(line) <= _OF_THE_START else line[:_OF_THE_START] + CUT)


def of_report(report: str, failure: Failure | None = None) -> str:
    kept = output.shorten(report, _OF_A_REPORT)
    if failure is None or len(report) <= _OF_A_REPORT:
        return kept
    return output.shorten(f"{kept}\n\nThe cause: {_cause(failure)}")


def _cause(failure: Failure) -> str:
    """The opening of the innermost exception, which may be pasted into another's message."""
    part = failure.to_explain[0]
    lines = _lines(part.errors[0 if part.mismatch else -1])
    if any(_TRACEBACK in line for line in lines[:2]):
        below = (line for line in lines[1:] if _TRACEBACK not in line)
        lines = [line for line in below if not line.startswith('File "')] or lines
    opening = " ".join(lines[:2])
    # Dynamo lists an operator's arguments first, and says what went wrong after them.
    return opening if len(opening) <= _OF_THE_START else opening[-_OF_THE_CAUSE:]


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
