"""Every known bug as plain data, which `multirank bugs --update` stores. Reading needs no torch."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Collection, Sequence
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
    models: list[str] = dataclasses.field(default_factory=list)
    """If only some of transformers' architectures have it. `provided` then names them in prose."""

    def is_of(self, models: Collection[str]) -> bool:
        """Whether it is these architectures' own."""
        return not set(models).isdisjoint([*self.models, *["llama"] * (["llama"] in self.needs)])

    def what_else(self, job: recipe.Recipe, models: Collection[str]) -> list[str] | None:
        is_named = not set(models).isdisjoint(self.models)
        words = job.words | {*["moe"] * is_named, *{"llama"}.intersection(models)}
        lacking = [either[0] for either in self.needs if words.isdisjoint(either)]
        more = [recipe.WORDS[word].otherwise for word in lacking]
        if not all(more) or ("sp" in lacking and job.has("nosp")):
            return None
        if models and not is_named and (self.models or "llama" in lacking):
            return None
        return [*more, self.provided] if self.provided and not is_named else more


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

    def what_else(
        self, job: recipe.Recipe, on: Lookup | None = None, models: Collection[str] = ()
    ) -> list[str] | None:
        """What more it takes for a job to meet the bug, on these versions or on any.

        None if it cannot, as it lacks an ingredient that nobody leaves unsaid, or says `nosp`,
        or has another model. page/recipe.js has this rule and the next.
        """
        ways = self.ways if on is None else self.triggers_on(on)
        answers = (way.what_else(job, models) for way in ways)
        return min((more for more in answers if more is not None), key=len, default=None)

    def has_its_ingredients(self, job: recipe.Recipe) -> bool:
        return any(all(not job.words.isdisjoint(one) for one in way.needs) for way in self.ways)

    def distance(self, job: recipe.Recipe, more: Sequence[str]) -> tuple[bool, int, bool, int]:
        """A bug of just this job's ingredients is nearer than one that any job may meet."""
        shared = max(
            sum(60 // len(either) for either in way.needs if not job.words.isdisjoint(either))
            for way in self.ways
        )
        return bool(more), -shared, bool(self.fixed_in), len(more)


def _triggers(bugs: Sequence[Bug]) -> list[Trigger]:
    whens: dict[tuple[recipe.Needs, str, str], list[str]] = {}
    for bug in bugs:
        provided = bug.provided or _ON_DEVICE[bug.device]
        whens.setdefault((recipe.needs(bug.needs), provided, bug.models), []).append(bug.range)
    return [
        Trigger(when, list(map(list, needs)), provided, models.split())
        for (needs, provided, models), described in sorted(whens.items())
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
