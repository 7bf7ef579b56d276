"""What the catalogue says of a bug, as plain data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from multirank.bugs import marker
from multirank.bugs.marker import KnownBug

_WORKAROUND = "Workaround:"


@dataclass
class Entry:
    id: str
    breaks: str
    workaround: str
    file: str
    """Of the test that describes it, from the suite's root."""
    features: list[str]
    ranges: list[str]
    fixed_in: list[str]
    """Any one of these releases ends it."""
    installed: bool
    """Whether the installed versions are in one of its ranges."""
    proven: bool

    @property
    def link(self) -> str:
        return marker.link(self.id)


def is_about(docstring: str, bug_id: str) -> bool:
    """A file is about the first report that it links to. It may mark others that it meets."""
    first = re.search(r"https://github\.com/[\w.-]+/[\w.-]+/issues/\d+", docstring)
    return first is not None and first[0] == marker.link(bug_id)


def description(about: str) -> tuple[str, str]:
    """What breaks is the first paragraph, and the workaround the one that says so."""
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", about.strip())]
    workarounds = (p.removeprefix(_WORKAROUND) for p in paragraphs if p.startswith(_WORKAROUND))
    return paragraphs[0], next(workarounds, "").strip()


def fixed_in(bugs: Sequence[KnownBug]) -> list[str]:
    """For each package that closes every range of a bug, the release that closes the last."""
    ends = [
        {r.name: Version(b.version) for r in bug.when for b in r.specifier if b.operator == "<"}
        for bug in bugs
    ]
    closing = [name for name in ends[0] if all(name in end for end in ends)]
    return [f"{name} {max(end[name] for end in ends)}" for name in closing]


def order(entry: Entry) -> tuple[str, int]:
    name, _, number = entry.id.partition("#")
    return name, int(number or 0)
