"""The answer of `multirank bugs`: the bugs of a recipe on some versions, or of a move to others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from multirank.bugs import entries
from multirank.bugs.entries import Entry
from multirank.bugs.ranges import Lookup
from multirank.catalogue import listing, standings, versions
from multirank.catalogue.stored import StoredRuns
from multirank.catalogue.versions import Versions
from multirank.recipe import PARALLELISMS, Recipe

_NEAREST = 5


@dataclass(frozen=True)
class Query:
    recipe: Recipe | None
    on: Versions
    """Empty for every release."""
    to: Versions | None = None
    models: Sequence[str] = ()
    """The architectures of the job's model, if that was named."""


@dataclass(frozen=True)
class Found:
    entry: Entry
    what_else: list[str] | None
    """Beyond the recipe, if one was given."""
    seen: bool | None
    """Whether a stored run shows it on those versions, if any were given."""


class Answer:
    def __init__(self, known: Sequence[Entry], question: Query, runs: StoredRuns) -> None:
        self.question, self._known, self._runs = question, known, runs
        self._releases: list[standings.OnRelease] = []
        if question.recipe and question.to is None:
            every = list(entries.load().values())  # `known` may be only those that -k selects
            self._releases = standings.of(question.recipe, question.models, every, runs.main())
        self.bugs = self._on(question.on)
        self.move: dict[str, list[Found]] = {}
        if question.to is not None:
            after = self._on(question.to)
            had, has = ({found.entry.id for found in side} for side in (self.bugs, after))
            self.move = {
                "fixes": [found for found in self.bugs if found.entry.id not in has],
                "brings": [
                    found for found in after if found.entry.id not in had and self._was_clear(found)
                ],
                "leaves": [found for found in after if found.entry.id in had],
            }

    def as_data(self) -> dict[str, object]:
        lists = {"bugs": self.bugs} | self.move
        return {
            "recipe": self.question.recipe and list(self.question.recipe.given),
            "models": self.question.models,
            "releases": [one.as_data() for one in self._releases],
            "on": self.question.on,
            "to": self.question.to,
            **{name: list(map(_as_data, found)) for name, found in lists.items()},
            "notes": list(self._notes()),
            "summary": self._summary(),
        }

    def as_text(self, long: bool = False) -> str:
        blocks = [standings.as_text(self._job(), self._releases)] if self._releases else []
        for heading, found in self._groups().items():
            brief = [] if long else [one for one in found if one.what_else]
            blocks += [listing.wrapped(f"{heading}:")] if heading and found else []
            blocks += [_as_text(one) for one in found if one not in brief]
            blocks += ["\n".join(map(_in_brief, brief, range(len(brief))))] if brief else []
        if not long and any(one.what_else for one in self.bugs):
            blocks.append("--long gives each with its link, its workaround and its range.")
        ending = [*map(listing.wrapped, self._notes()), listing.wrapped(self._summary())]
        return "\n\n".join([*blocks, "\n".join(ending)])

    def _on(self, given: Versions) -> list[Found]:
        found, recipe, models = [], self.question.recipe, self.question.models
        lookup = given.get if given else None
        for entry in self._known:
            if self._applies(entry, lookup) and (not given or versions.have(given, entry)):
                more = entry.what_else(recipe, lookup, models) if recipe else None
                found.append(Found(entry, more, self._runs.show(entry, given) if given else None))
        if recipe:
            found.sort(key=lambda one: one.entry.distance(recipe, one.what_else or ()))
        return found

    def _applies(self, entry: Entry, on: Lookup | None) -> bool:
        recipe, models = self.question.recipe, self.question.models
        if recipe:
            return entry.what_else(recipe, on, models) is not None
        ways = entry.ways if on is None else entry.triggers_on(on)
        return not models or any(way.is_of(models) for way in ways)

    def _job(self) -> str:
        recipe, models = self.question.recipe, self.question.models
        return " with ".join([*([" ".join(recipe.given)] if recipe else []), *models[:1]])

    def _was_clear(self, found: Found) -> bool:
        return versions.have(self.question.on, found.entry) is not None

    def _groups(self) -> dict[str, list[Found]]:
        if self.move:
            return {f"The move {verb}": found for verb, found in self.move.items()}
        if self.question.recipe is None:
            return {"": self.bugs}
        where = versions.in_words(self.question.on) or "some release"
        return {
            f"On {where}, every job with this recipe meets these bugs": [
                found for found in self.bugs if not found.what_else
            ],
            f"On {where}, these need something more. The nearest come first": [
                found for found in self.bugs if found.what_else
            ],
        }

    def _notes(self) -> Iterator[str]:
        recipe, on = self.question.recipe, self.question.on
        if recipe and recipe.words.isdisjoint(PARALLELISMS):
            yield "The recipe names no parallelism, so the bugs that need one are left out."
        if self.question.models and recipe and recipe.has("tp"):
            yield "With a model, tp stands for the plan that transformers has for it."
        if self.question.models and not recipe:
            yield "These are the model's own bugs. Add --recipe for those that any model meets."
        if on:
            yield from self._undecided(on)
        yield from dict.fromkeys(
            [*self._runs.limits(on), *self._runs.limits(self.question.to or {})]
        )
        if self._runs.devices() <= {"cpu"}:
            yield "Every stored run was on CPU, so bugs that need a GPU may be missing."

    def _undecided(self, on: Versions) -> Iterator[str]:
        by_reason: dict[str, list[str]] = {}
        for entry in self._known:
            if self._applies(entry, None) and versions.have(on, entry) is None:
                missing = " and ".join(versions.undecided_by(on, entry))
                reason = f"no version of {missing} is given" if missing else "no range is proven"
                by_reason.setdefault(reason, []).append(entry.id)
        for reason, ids in by_reason.items():
            yield f"Left out, as {reason}: {', '.join(ids)}."

    def _summary(self) -> str:
        on, to = self.question.on, self.question.to
        scope = self._job() and f" for {self._job()}"
        if to is not None:
            counts = ", ".join(f"{verb} {len(found)}" for verb, found in self.move.items())
            return f"From {versions.in_words(on)} to {versions.in_words(to)}{scope}: {counts}."
        where = versions.in_words(on) or "some release"
        text = f"{len(self.bugs)} of {len(self._known)} bugs are known on {where}{scope}."
        if count := sum(found.entry.upstream.is_no_defect for found in self.bugs):
            text += f" For upstream, {count} of those are by design or feature requests."
        return text


def _as_data(found: Found) -> dict[str, object]:
    return listing.as_data(found.entry) | {"what_else": found.what_else, "seen": found.seen}


def _in_brief(found: Found, place: int) -> str:
    condition = f"only {', '.join(found.what_else or ())}"
    return listing.in_brief(found.entry, condition, described=place < _NEAREST)


def _as_text(found: Found) -> str:
    if found.what_else is None:
        details = [f"needs: {listing.needs(found.entry)}"]
    else:
        details = [f"only: {', '.join(found.what_else)}"] if found.what_else else []
    if found.seen is False:
        details.append("evidence: in range, but no stored run shows it on these releases")
    return listing.as_text(found.entry, details)
