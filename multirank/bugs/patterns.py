"""Checks the regular expressions of a signature."""

from __future__ import annotations

import re
from collections.abc import Sequence

# A pattern that fits all of these would fit any failure.
_UNRELATED_ERRORS = (
    "ZeroDivisionError: division by zero",
    "KeyError: 'weight'",
    "OSError: [Errno 28] No space left on device",
)
_UNRELATED_PLACES = ("/home/a/train.py", "/usr/lib/python3/json/decoder.py", "/opt/x/_io.py")


def of_error(name: str, value: object) -> re.Pattern[str]:
    return _pattern(name, value, _UNRELATED_ERRORS)


def of_place(name: str, value: object) -> re.Pattern[str]:
    return _pattern(name, value, _UNRELATED_PLACES)


def _pattern(name: str, value: object, unrelated: Sequence[str]) -> re.Pattern[str]:
    if not isinstance(value, str | re.Pattern):
        raise ValueError(f"{name} must be a regular expression, not {value!r}")
    try:
        pattern = re.compile(value)
    except re.error as error:
        raise ValueError(f"{name}={value!r} is not a regular expression: {error}") from None
    if not isinstance(pattern.pattern, str):
        raise ValueError(f"{name} must be text, not bytes")
    if pattern.search("") or all(map(pattern.search, unrelated)):
        raise ValueError(f"{name}={value!r} matches anything, so it would hide the next bug")
    return pattern
