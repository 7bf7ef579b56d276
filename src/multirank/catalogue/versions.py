"""Versions that a user names or has, and whether they have a bug."""

from __future__ import annotations

import re
from collections.abc import Mapping

from packaging.version import InvalidVersion, Version

from multirank.base import installed
from multirank.base.errors import BadInput
from multirank.bugs import entries, ranges
from multirank.bugs.entries import Entry

Versions = Mapping[str, str]


def packages() -> list[str]:
    marked = (text for entry in entries.load().values() for text in entry.marked)
    named = (r.name for text in marked for r in ranges.parse_described(text))
    return list(dict.fromkeys([*installed.PACKAGES, *named]))


def parse(text: str, option: str) -> dict[str, str]:
    """Reads `torch==2.7.1 torchao==0.11.0`."""
    found: dict[str, str] = {}
    known = packages()
    for word in re.sub(r"\s*==\s*", "==", text).replace(",", " ").split() or [""]:
        name, equals, version = word.lower().partition("==")
        if not equals:
            raise BadInput(f"{option}: {word!r} is not a version such as torch==2.7.1")
        if name not in known:
            raise BadInput(f"{option}: no bug depends on {name!r}, only on {', '.join(known)}")
        if found.setdefault(name, _checked(name, version)) != version:
            raise BadInput(f"{option} names two versions of {name}")
    return found


def here() -> dict[str, str]:
    found = {name: installed.version(name) for name in packages()}
    return {name: _checked(name, version) for name, version in found.items() if version}


def in_words(versions: Versions) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def have(versions: Versions, entry: Entry) -> bool | None:
    """None where that cannot be said: the bug has no range, or hangs on a package not given."""
    if entry.triggers_on(versions.get):
        return True
    return None if not entry.ranges or undecided_by(versions, entry) else False


def undecided_by(versions: Versions, entry: Entry) -> list[str]:
    """The packages that are not given, in ranges that those given do not rule out."""
    missing: set[str] = set()
    for requirements in map(ranges.parse_described, entry.ranges):
        at = ranges.locate([r for r in requirements if r.name in versions], versions.get)
        if at.inside or not at.certain:
            missing.update(r.name for r in requirements if r.name not in versions)
    return sorted(missing)


def _checked(name: str, version: str) -> str:
    try:
        Version(version)
    except InvalidVersion:
        raise BadInput(f"{name} has the version {version!r}, which is not PEP 440") from None
    return version
