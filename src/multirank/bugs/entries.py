"""Every known bug as plain data, which `multirank bugs --update` stores. Reading needs no torch."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.version import Version

from multirank import recipe, suite
from multirank.base.errors import BadInput
from multirank.bugs import marker, ranges
from multirank.bugs.marker import Bug, Sign, Upstream
from multirank.bugs.ranges import Lookup

UPDATE = "multirank bugs --update"
_ON_DEVICE = {None: "", "cpu": "on CPU", "cuda": "on GPUs"}


@dataclass
class Trigger:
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
    """Of a test that shows it, from the suite's root."""
    ranges: list[str]
    """Merged. Empty where none could be proven."""
    marked: list[str]
    """The range of each marker, as a results file words it."""
    fixed_in: list[str]
    """Any one of these releases ends it."""
    proven: bool
    upstream: Upstream
    ways: list[Trigger]
    signs: list[Sign]

    @classmethod
    def of(cls, bugs: Sequence[Bug], file: str) -> Entry:
        """From all the ways in which one bug shows."""
        first, marked = bugs[0], [bug for bug in bugs if bug.when]
        return cls(
            id=first.id,
            link=marker.link(first.id),
            breaks=first.about,
            workaround=first.workaround,
            aliases=list(first.also),
            file=file,
            ranges=ranges.merged(bug.range for bug in marked),
            marked=sorted({bug.range for bug in marked}),
            fixed_in=fixed_in(marked),
            proven=any(bug.proven_on for bug in marked),
            upstream=first.status,
            ways=_triggers(bugs),
            signs=sorted({sign for bug in bugs for sign in bug.signs}, key=repr),
        )

    def triggers_on(self, versions: Lookup) -> list[Trigger]:
        """A nightly at a bound may have the bug, so it counts."""
        ranged = (way for way in self.ways if way.when)
        places = (
            (way, ranges.locate(ranges.parse_described(way.when), versions)) for way in ranged
        )
        return [way for way, at in places if at.inside or not at.certain]

    def what_else(self, job: recipe.Recipe, on: Lookup | None = None) -> list[str] | None:
        """What more it takes for a job to meet the bug, on these versions or on any.

        None if it cannot, as it lacks an ingredient that nobody leaves unsaid, or says `nosp`.
        page/recipe.js has the same rule.
        """
        answers = []
        for way in self.ways if on is None else self.triggers_on(on):
            lacking = [either[0] for either in way.needs if job.words.isdisjoint(either)]
            more = [recipe.WORDS[word].otherwise for word in lacking]
            if all(more) and not ("sp" in lacking and job.has("nosp")):
                answers.append([*more, way.provided] if way.provided else more)
        return min(answers, key=len, default=None)


def _triggers(bugs: Sequence[Bug]) -> list[Trigger]:
    whens: dict[tuple[recipe.Needs, str], list[str]] = {}
    for bug in bugs:
        provided = bug.provided or _ON_DEVICE[bug.device]
        whens.setdefault((recipe.needs(bug.needs), provided), []).append(bug.range)
    return [
        Trigger(when, list(map(list, needs)), provided)
        for (needs, provided), described in sorted(whens.items())
        for when in ranges.merged(filter(None, described)) or [""]
    ]


def fixed_in(bugs: Sequence[Bug]) -> list[str]:
    """For each package that closes every range of a bug, the release that closes the last."""
    ends = [
        {r.name: Version(b.version) for r in each for b in r.specifier if b.operator == "<"}
        for each in (bug.requirements for bug in bugs)
    ]
    closing = [name for name in next(iter(ends), ()) if all(name in end for end in ends)]
    return [f"{name} {max(end[name] for end in ends)}" for name in closing]


def path() -> Path:
    return suite.root() / suite.CATALOGUE


@functools.cache
def load() -> dict[str, Entry]:
    """By id, in the order of the docs. A bug of another project's tests is not among them."""
    try:
        return {entry.id: entry for entry in read(path())}
    except (OSError, msgspec.DecodeError) as error:
        raise BadInput(f"{path()} cannot be read ({error}): run {UPDATE}") from None


def read(file: Path) -> list[Entry]:
    return msgspec.json.decode(file.read_bytes(), type=list[Entry])


def as_stored(found: Sequence[Entry]) -> str:
    """In order, with a line for each bug, so that changes to two bugs merge."""
    lines = (json.dumps(dataclasses.asdict(entry)) for entry in sorted(found, key=_order))
    return "[\n" + ",\n".join(lines) + "\n]\n"


def _order(entry: Entry) -> tuple[str, int]:
    name, _, number = entry.id.partition("#")
    return name, int(number or 0)
