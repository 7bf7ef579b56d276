"""The answer of `multirank bugs`: the bugs of a recipe on some versions, or of a move to others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from multirank.bugs.entries import Entry
from multirank.catalogue import listing, versions
from multirank.catalogue.stored import StoredRuns
from multirank.catalogue.versions import Versions
from multirank.recipe import PARALLELISMS, Recipe


@dataclass(frozen=True)
class Query:
    recipe: Recipe | None
    on: Versions
    """Empty for every release."""
    to: Versions | None = None


@dataclass(frozen=True)
class Found:
    entry: Entry
    what_else: list[str] | None
    """Beyond the recipe, if one was given."""
    seen: bool | None
    """Whether a stored run shows it on those versions, if any were given."""


class Answer:
    def __init__(self, known: Sequence[Entry], question: Query) -> None:
        self.question, self._known, self._runs = question, known, StoredRuns()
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
            "on": self.question.on,
            "to": self.question.to,
            **{name: list(map(_as_data, found)) for name, found in lists.items()},
            "notes": list(self._notes()),
            "summary": self._summary(),
        }

    def as_text(self) -> str:
        blocks = []
        for heading, found in self._groups().items():
            blocks += [f"{heading}:"] if heading and found else []
            blocks += map(_as_text, found)
        ending = [*map(listing.wrapped, self._notes()), listing.wrapped(self._summary())]
        return "\n\n".join([*blocks, "\n".join(ending)])

    def _on(self, given: Versions) -> list[Found]:
        found, recipe = [], self.question.recipe
        for entry in self._known:
            lookup = given.get if given else None
            more = None if recipe is None else entry.what_else(recipe, lookup)
            if (recipe is None or more is not None) and (not given or versions.have(given, entry)):
                found.append(Found(entry, more, self._runs.show(entry, given) if given else None))
        return sorted(found, key=lambda one: len(one.what_else or ()))

    def _was_clear(self, found: Found) -> bool:
        return versions.have(self.question.on, found.entry) is not None

    def _groups(self) -> dict[str, list[Found]]:
        if self.move:
            return {f"The move {verb}": found for verb, found in self.move.items()}
        if self.question.recipe is None:
            return {"": self.bugs}
        return {
            "Every job with this recipe meets these bugs": [
                found for found in self.bugs if not found.what_else
            ],
            "It meets these if it also does what `only` says": [
                found for found in self.bugs if found.what_else
            ],
        }

    def _notes(self) -> Iterator[str]:
        recipe, on = self.question.recipe, self.question.on
        if recipe and recipe.words.isdisjoint(PARALLELISMS):
            yield "The recipe names no parallelism, so the bugs that need one are left out."
        if on:
            yield from self._undecided(on)
        yield from dict.fromkeys(
            [*self._runs.limits(on), *self._runs.limits(self.question.to or {})]
        )
        if self._runs.devices() <= {"cpu"}:
            yield "Every stored run was on CPU, so bugs that need a GPU may be missing."

    def _undecided(self, on: Versions) -> Iterator[str]:
        recipe, by_reason = self.question.recipe, dict[str, list[str]]()
        for entry in self._known:
            applies = recipe is None or entry.what_else(recipe) is not None
            if applies and versions.have(on, entry) is None:
                missing = " and ".join(versions.undecided_by(on, entry))
                reason = f"no version of {missing} is given" if missing else "no range is proven"
                by_reason.setdefault(reason, []).append(entry.id)
        for reason, ids in by_reason.items():
            yield f"Left out, as {reason}: {', '.join(ids)}."

    def _summary(self) -> str:
        recipe, on, to = self.question.recipe, self.question.on, self.question.to
        scope = f" for {' '.join(recipe.given)}" if recipe else ""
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


def _as_text(found: Found) -> str:
    if found.what_else is None:
        details = [f"needs: {listing.needs(found.entry)}"]
    else:
        details = [f"only: {', '.join(found.what_else)}"] if found.what_else else []
    if found.seen is False:
        details.append("evidence: in range, but no stored run shows it on these releases")
    return listing.as_text(found.entry, details)
