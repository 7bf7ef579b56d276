"""Whether installed versions lie in a bug's range, nightlies and source builds included."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier
from packaging.version import InvalidVersion, Version

from multirank.base.errors import BadInput
from multirank.bugs import ranges

Lookup = Callable[[str], "str | None"]
"""Gives a package's installed version, or None."""

# A commit after a vendor's name, as in `+rocm7.0.0.git1a2b3c`, is of their release branch.
_SOURCE_BUILD = re.compile(r"git|g?[0-9a-f]{7,}(\.|$)")


class BadVersion(BadInput, ValueError):
    """A package's version cannot be compared with others."""


@dataclass(frozen=True)
class Position:
    inside: bool
    """Whether the versions are in range, with each prerelease counted as its release."""
    certain: bool = True
    """False for a prerelease of a bound's own release, which may fall either side of the change."""


@functools.cache
def parse(text: str) -> Requirement:
    """Reads one requirement of a `when`; raises ValueError with the cause."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{text!r} is not a range like 'torch>=2.4,<2.6': {cause}") from None
    if requirement.url or requirement.marker or requirement.extras:
        raise ValueError(f"{text!r} may have only a package and its bounds")
    if not requirement.specifier:
        raise ValueError(f"{text!r} has no bound: start it at the first release seen to fail")
    if any(bound.operator == "===" for bound in requirement.specifier):
        raise ValueError(f"{text!r} uses ===, which has no meaning for a range: use ==")
    if is_empty(list(requirement.specifier)):
        raise ValueError(f"no version satisfies {text!r}")
    return requirement


def describe(requirements: Iterable[Requirement]) -> str:
    # `packaging` sorts "<" before ">", and a range reads better from its lower end.
    return "; ".join(
        r.name + ",".join(sorted(map(str, r.specifier), key=lambda b: (b[0] != ">", b)))
        for r in requirements
    )


def parse_described(text: str) -> list[Requirement]:
    """The inverse of `describe`, for a range as a results file holds it."""
    return [parse(part) for part in text.split("; ")]


def is_empty(bounds: list[Specifier]) -> bool:
    """A range that holds anything holds one of its bounds, a version just above one, or 0."""
    candidates = [Version("0")]
    for bound in bounds:
        for edge in _edges(bound):
            padded = ".".join(map(str, (*edge.release, 0, 0, 0, 0)[:5]))
            candidates += [edge, Version(f"{padded}.1")]
            if edge.dev is not None:
                candidates.append(Version(f"{edge.base_version}.dev{edge.dev + 1}"))
    return not any(all(_holds(bound, version) for bound in bounds) for version in candidates)


def locate(requirements: Iterable[Requirement], lookup: Lookup) -> Position:
    """Where the installed versions stand against requirements that must all hold."""
    positions = []
    for requirement in requirements:
        version = _installed(requirement.name, lookup)
        if version is None:
            return Position(inside=False)
        positions += [_against(bound, version) for bound in requirement.specifier]
    if Position(inside=False) in positions:
        return Position(inside=False)
    return Position(all(p.inside for p in positions), all(p.certain for p in positions))


def is_prerelease(version: Version) -> bool:
    """True of nightlies, release candidates and source builds; `+cu128` marks none of them."""
    return version.is_prerelease or bool(_SOURCE_BUILD.match(version.local or ""))


def version_of(package: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise BadVersion(f"{package} has the version {text!r}, which is not PEP 440") from None


def _installed(package: str, lookup: Lookup) -> Version | None:
    text = lookup(package)
    return version_of(package, text) if text else None


def _against(bound: Specifier, version: Version) -> Position:
    edges = _edges(bound)
    release = Version(version.base_version)
    if not is_prerelease(version):
        return Position(_holds(bound, release))
    if edges[0].is_devrelease:
        dated = version.is_devrelease and release == Version(edges[0].base_version)
        return Position(_holds(bound, Version(version.public) if dated else release))
    on_edge = any(release == Version(edge.base_version) for edge in edges)
    return Position(_holds(bound, release), certain=not on_edge)


def _edges(bound: Specifier) -> list[Version]:
    """The versions at which a bound's answer changes; `==2.9.*` and `~=2.9.1` have two."""
    first = Version(bound.version.removesuffix(".*"))
    if bound.version.endswith(".*"):
        prefix = first.release
    elif bound.operator == "~=":
        prefix = first.release[:-1]
    else:
        return [first]
    return [first, Version(".".join(map(str, (*prefix[:-1], prefix[-1] + 1))))]


def _holds(bound: Specifier, version: Version) -> bool:
    # Plain ordering: PEP 440 would keep 2.9.0.dev1 out of `<2.9`, and post releases out of `>2.9`.
    if bound.operator == "<":
        return version < Version(bound.version)
    if bound.operator == ">":
        return version > Version(bound.version)
    return bound.contains(version, prereleases=True)


_Span = tuple[str | None, str | None]
"""From a version up to another. None is no bound."""
_Box = dict[str, _Span]


def merged(described: Iterable[str]) -> list[str]:
    """Joins the ranges of one bug where they touch or overlap, for people to read.

    Takes and gives ranges as `ranges.describe` words them, the oldest first.
    """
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
