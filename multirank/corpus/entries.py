"""What the catalogue says of a bug, as plain data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from multirank.bugs import marker
from multirank.bugs.facts import Sign, Upstream
from multirank.bugs.marker import KnownBug
from multirank.bugs.ranges import Lookup, locate, parse_described

_WORKAROUND = "Workaround:"


@dataclass
class Way:
    """Ingredients that bring a bug on, and the releases on which they do."""

    when: str
    """Empty where no range could be proven."""
    needs: list[list[str]]
    """Every one of these, each a choice of words."""
    provided: str


@dataclass
class Entry:
    id: str
    link: str
    """To the report, or for an unreported bug to its page, from the suite's root."""
    breaks: str
    workaround: str
    aliases: list[str]
    """Other reports of the same bug."""
    file: str
    """Of the test that describes it, from the suite's root."""
    ranges: list[str]
    """Merged. Empty where none could be proven."""
    marked: list[str]
    """The range of each marker, as a results file words it."""
    fixed_in: list[str]
    """Any one of these releases ends it."""
    proven: bool
    upstream: Upstream
    ways: list[Way]
    signs: list[Sign]

    def ways_on(self, versions: Lookup) -> list[Way]:
        """A nightly at a bound may have the bug, so it counts."""
        places = [
            (way, locate(parse_described(way.when), versions)) for way in self.ways if way.when
        ]
        return [way for way, at in places if at.inside or not at.certain]


def is_about(docstring: str, bug_id: str) -> bool:
    """A file is about the first report that it links to. It may mark others that it meets."""
    first = re.search(r"https://github\.com/[\w.-]+/[\w.-]+/issues/\d+", docstring)
    return first is not None and first[0] == marker.link(bug_id)


def description(about: str) -> tuple[str, str]:
    """What breaks is the first paragraph, and the workaround the one that says so."""
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", about.strip())]
    workarounds = (p.removeprefix(_WORKAROUND) for p in paragraphs if p.startswith(_WORKAROUND))
    return paragraphs[0], next(workarounds, "").strip()


def aliases(about: str, bug_id: str) -> list[str]:
    """The reports that follow the link in its paragraph. A bare number is of the one before."""
    paragraph = about.partition(marker.link(bug_id))[2].partition("\n\n")[0]
    repository, found = bug_id.partition("#")[0], []
    for named, number in re.findall(r"([\w.-]+/[\w.-]+)?#(\d+)", paragraph):
        repository = named or repository
        found.append(f"{repository}#{number}")
    return found


def fixed_in(bugs: Sequence[KnownBug]) -> list[str]:
    """For each package that closes every range of a bug, the release that closes the last."""
    ends = [
        {r.name: Version(b.version) for r in bug.when for b in r.specifier if b.operator == "<"}
        for bug in bugs
    ]
    closing = [name for name in next(iter(ends), ()) if all(name in end for end in ends)]
    return [f"{name} {max(end[name] for end in ends)}" for name in closing]


def order(entry: Entry) -> tuple[str, int]:
    name, _, number = entry.id.partition("#")
    return name, int(number or 0)
