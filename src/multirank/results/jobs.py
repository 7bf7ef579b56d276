"""The job that a test stands for, and what a run's tests say of a job that someone asks about.

page/recipe.js has `standing` too.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from multirank import suite
from multirank.bugs.verdicts import FAILING
from multirank.recipe import KINDS, SIMULATED, WORDS, Recipe
from multirank.results.record import Record, Run

WORKS, FAILS, UNTESTABLE, NOT_RUN = "works", "fails", "could not be tested", "not run"
PLAIN = (
    *("fp32", "bf16", "adamw", "eager", "own", "llama", "even", "real", "plain"),
    *("model", "whole", "block", *KINDS["backend"], "gpipe", "1f1b"),
)
"""Every job has one of each kind, so these add nothing to a recipe."""
FAILED = ("known", *(verdict for verdict in FAILING if verdict != "fixed"))


@dataclass(frozen=True)
class Job:
    words: frozenset[str]
    """With all that they imply."""
    model: str = ""
    """One of transformers' architectures."""
    is_described: bool = False
    """Whether the words say all that it does. A report's test does more."""


@functools.cache
def of(test: str) -> Job:
    parts = test.partition("[")[2].removesuffix("]").split("-")
    words, model = [part for part in parts if part in WORDS], "llama" * ("llama" in parts)
    if is_architecture := test.startswith(suite.ARCHITECTURES):
        end = next((n for n, part in enumerate(parts) if part not in WORDS), len(parts) - 1)
        words, model = parts[:end], "-".join(parts[end:]) * bool(end)
    implied = Recipe.of(*words).words | ({model} & WORDS.keys())
    return Job(implied, model, is_architecture or test.startswith(suite.GRID))


def tests_of(recipe: Recipe, models: Collection[str], run: Run) -> Iterator[tuple[Record, bool]]:
    """Those that have all of it, each with whether it has nothing more.

    One rank of a simulated job has no numbers to compare, so it shows nothing to work.
    """
    for name, record in run.records.items():
        job = of(name)
        is_real = job.words.isdisjoint(SIMULATED.split("|"))
        if is_real and job.words >= recipe.words and (job.model in models or not models):
            is_usual = bool(models) or job.model in ("", "llama")
            more = job.words - recipe.words - {*PLAIN, *["moe"] * bool(models)}
            yield record, job.is_described and is_usual and not more


def standing(tests: Collection[tuple[Record, bool]], has_a_bug: bool, is_chance: bool) -> str:
    """`has_a_bug`: the run's versions have one that every such job meets.

    `is_chance`: the plain tests met a bug of something that the recipe leaves open.
    """
    verdicts = {record.verdict for record, _ in tests}
    plain = {record.verdict for record, is_plain in tests if is_plain} - {"skipped"}
    has_passed = bool(verdicts - {"skipped", *FAILED})
    if verdicts == {"skipped"}:
        return UNTESTABLE
    if has_a_bug or (plain and plain <= set(FAILED) and not (is_chance and has_passed)):
        return FAILS
    return WORKS if has_passed else NOT_RUN
