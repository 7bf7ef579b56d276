"""Joins the ranges of one bug where they touch or overlap, for people to read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from packaging.version import Version

from multirank.bugs import ranges

_Span = tuple[str | None, str | None]
"""From a version up to another. None is no bound."""
_Box = dict[str, _Span]


def merged(described: Iterable[str]) -> list[str]:
    """Takes and gives ranges as `ranges.describe` words them, the oldest first."""
    texts = sorted(set(described))
    boxes = [box for text in texts if (box := _box(text))]
    while pair := next((p for p in itertools.combinations(boxes, 2) if _union(*p)), None):
        boxes = [box for box in boxes if box not in pair] + [_union(*pair)]
    boxes.sort(key=lambda box: [(name, _start(span)) for name, span in box.items()])
    return [*map(_words, boxes), *(text for text in texts if not _box(text))]


def _box(text: str) -> _Box:
    """Empty for a range with other bounds than one `>=` and one `<` on each package."""
    box: _Box = {}
    for requirement in ranges.parse_described(text):
        bounds = {bound.operator: bound.version for bound in requirement.specifier}
        plain = len(bounds) == len(requirement.specifier) and set(bounds) <= {">=", "<"}
        if not plain or requirement.name in box:
            return {}
        box[requirement.name] = bounds.get(">="), bounds.get("<")
    return box


def _union(one: _Box, other: _Box) -> _Box:
    """Empty unless one range holds just what these two do."""
    differing = [name for name in one if one[name] != other.get(name)]
    if one.keys() != other.keys() or len(differing) != 1:
        return {}
    (name,) = differing
    first, second = sorted((one[name], other[name]), key=_start)
    if first[1] is not None and Version(first[1]) < _start(second):
        return {}
    end = max(first[1], second[1], key=Version) if first[1] and second[1] else None
    return one | {name: (first[0] or (None if end else "0"), end)}


def _start(span: _Span) -> Version:
    return Version(span[0] or "0")


def _words(box: _Box) -> str:
    return "; ".join(
        name + ",".join(sign + at for sign, at in zip((">=", "<"), span, strict=True) if at)
        for name, span in box.items()
    )
