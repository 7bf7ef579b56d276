"""Every known bug as plain data, with no torch imported and no process started.

`load()` reads a file that `multirank bugs --update` writes from the suite's markers.
`dataclasses.asdict` makes JSON of an entry, and of each value of `recipes.WORDS`.

Whether a bug applies to a recipe, which is a set of words (`what_else`):

1. Complete the recipe. Twice over, for each word in it so far: add `WORDS[word].implies`, unless
   one of `WORDS[word].unless` is among the words first given.
2. An entry has `ways`. A way's `needs` is a list of ingredients, each a list of words. An
   ingredient is lacking if none of its words is in the completed recipe.
3. A way is ruled out if it lacks an ingredient whose first word has an empty `otherwise`.
4. Else what more it takes is that `otherwise` of each lacking ingredient, and then the way's
   `provided` if that is not empty.
5. The bug applies if a way is left. The answer is the first of the shortest such lists; an empty
   one means that the recipe is enough.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from multirank import folders
from multirank.bugs import ranges, recipes
from multirank.corpus.entries import Entry, Way
from multirank.errors import BadInput

__all__ = ["UPDATE", "Entry", "Way", "as_stored", "load", "path", "read", "what_else"]

UPDATE = "multirank bugs --update"


def path() -> Path:
    return folders.suite() / "fixtures" / "catalogue.json"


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
    """A line for each bug, so that changes to two bugs merge."""
    return "[\n" + ",\n".join(json.dumps(dataclasses.asdict(entry)) for entry in found) + "\n]\n"


def what_else(
    entry: Entry, words: Iterable[str], versions: ranges.Lookup | None = None
) -> list[str] | None:
    """What more it takes for a job to meet the bug, or None if it cannot.

    With `versions`, only the ways that those releases have are counted.
    """
    recipe, answers = recipes.complete(words), []
    for way in entry.ways if versions is None else entry.ways_on(versions):
        more = [recipes.WORDS[one[0]].otherwise for one in way.needs if recipe.isdisjoint(one)]
        if all(more):
            answers.append([*more, way.provided] if way.provided else more)
    return min(answers, key=len, default=None)
