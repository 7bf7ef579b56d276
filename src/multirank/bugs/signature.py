"""What tells one failure from others: patterns for an error, or bounds on a `Mismatch`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from multirank.oracle.tolerances import TOLERANCES

Bounds = tuple[float, float]
_KINDS = (*TOLERANCES, "feature")
_PROBLEMS = ("", "missing", "unexpected")


@dataclass(frozen=True)
class Signature:
    """All that is given must hold of the first finding. NaN fits no signature."""

    kind: str
    step: int | None = None
    tensor: str | None = None
    """A regular expression for the whole name."""
    problem: str = ""
    size: Bounds | Callable[[int], Bounds] | None = None
    factor: Bounds | Callable[[int], Bounds] | None = None
    """For both, a function takes the number of ranks."""
    count: int | None = None
    """Of the tensors that are off in this way, in that step."""

    def fits(self, mismatch: Mapping[str, Any]) -> bool:
        first = mismatch["findings"][0]
        alike = {f["tensor"] for f in mismatch["findings"] if f["kind"] == first["kind"]}
        return (
            (first["kind"], first["problem"]) == (self.kind, self.problem)
            and (bool(self.problem) or math.isfinite(first["size"]))
            and self.step in (None, first["step"])
            and self.count in (None, len(alike))
            and (self.tensor is None or re.fullmatch(self.tensor, first["tensor"]) is not None)
            and _is_within(first["size"], _on(mismatch["ranks"], self.size))
            and _is_within(first["factor"], _on(mismatch["ranks"], self.factor))
        )

    def __str__(self) -> str:
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) not in (None, "")}
        words = (f"{k} {f'{v(2)} on 2 ranks' if callable(v) else v}" for k, v in given.items())
        return f"a Mismatch with {', '.join(words)}"


def parse(value: object) -> Signature:
    """Raises ValueError, with the cause, for a malformed one."""
    names = [field.name for field in fields(Signature)]
    if not isinstance(value, Mapping) or "kind" not in value or not set(value) <= set(names):
        others = ", ".join(names[1:])
        raise ValueError(f"mismatch must be a dict of kind and any of {others}, not {value!r}")
    found = Signature(**value)
    demands = {
        "kind": (found.kind in _KINDS, f"one of {', '.join(_KINDS)}"),
        "problem": (found.problem in _PROBLEMS, "'missing' or 'unexpected'"),
        "step": (_is_count(found.step), "a whole number from 1"),
        "count": (_is_count(found.count), "a whole number from 1"),
        "tensor": (_is_pattern(found.tensor), "a regular expression"),
        "size": (_is_bounds(_on(2, found.size)), "a pair of numbers, the lower first"),
        "factor": (_is_bounds(_on(2, found.factor)), "a pair of numbers, the lower first"),
    }
    for name, (holds, wanted) in demands.items():
        if not holds:
            raise ValueError(f"mismatch: {name} must be {wanted}, not {value[name]!r}")
    if len(value) == 1:
        raise ValueError("mismatch names only a kind, so it would hide the next bug of that kind")
    return found


def _on(ranks: int, bounds: Bounds | Callable[[int], Bounds] | None) -> Bounds | None:
    return bounds(ranks) if callable(bounds) else bounds


def _is_within(value: float | None, bounds: Bounds | None) -> bool:
    return bounds is None or (value is not None and bounds[0] <= value <= bounds[1])


def _is_count(value: object) -> bool:
    return value is None or (type(value) is int and value >= 1)


def _is_bounds(value: object) -> bool:
    if not isinstance(value, tuple | list):
        return value is None
    return len(value) == 2 and all(type(v) in (int, float) for v in value) and value[0] <= value[1]


def _is_pattern(value: Any) -> bool:
    try:
        return value is None or isinstance(re.compile(value).pattern, str)
    except (re.error, TypeError):
        return False


# A pattern that fits all of these would fit any failure.
_UNRELATED_ERRORS = (
    "ZeroDivisionError: division by zero",
    "KeyError: 'weight'",
    "OSError: [Errno 28] No space left on device",
)
_UNRELATED_PLACES = ("/home/a/train.py", "/usr/lib/python3/json/decoder.py", "/opt/x/_io.py")


def check_patterns(prefix: str, match: object, where: object) -> None:
    """Raises ValueError, with the cause."""
    if match is not None:
        _check(f"{prefix}match", match, _UNRELATED_ERRORS)
    if where is not None:
        _check(f"{prefix}where", where, _UNRELATED_PLACES)


def _check(name: str, value: object, unrelated: Sequence[str]) -> None:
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
