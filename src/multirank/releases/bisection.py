"""Finds where an outcome changes along a list of builds, stepping over those that say nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from multirank.results import diff
from multirank.results.record import Run


@dataclass(frozen=True)
class Behaviour:
    """What a build did. Markers play no part: a known failure is a failure."""

    failure: str = ""
    unusable: str = ""
    """Why the build says nothing about the test, if so."""
    commit: str | None = None

    def is_like(self, other: Behaviour) -> bool:
        usable = not (self.unusable or other.unusable)
        return usable and diff.is_same_failure(self.failure, other.failure)

    def __str__(self) -> str:
        return self.unusable or (f"fails with {self.failure}" if self.failure else "passes")


def behaviour_of(run: Run) -> Behaviour:
    records = sorted(run.records.values(), key=lambda record: record.id)
    if not run.complete:
        return Behaviour(unusable="the run did not finish")
    for record in records:
        if record.verdict in ("skipped", "error"):
            return Behaviour(unusable=f"{record.verdict}: {record.skip_reason or record.signature}")
    failure = next((record.signature for record in records if record.signature), "")
    return Behaviour(failure, commit=run.setting.torch_commit)


def search(
    count: int, first: Behaviour, last: Behaviour, attempt: Callable[[int], Behaviour]
) -> range:
    """Builds 0 and `count - 1` gave `first` and `last`.

    Returns the range from the last build like the first to the first like the last. Whatever lies
    within it was tried, and was like neither.
    """
    low, high = 0, count - 1
    stepped_over: set[int] = set()
    while untried := _from_the_middle(low, high, stepped_over):
        outcome = attempt(untried[0])
        if outcome.is_like(first):
            low = untried[0]
        elif outcome.is_like(last):
            high = untried[0]
        else:
            stepped_over.add(untried[0])
    return range(low, high + 1)


def _from_the_middle(low: int, high: int, without: set[int]) -> Sequence[int]:
    inside = set(range(low + 1, high)) - without
    return sorted(inside, key=lambda index: (abs(2 * index - low - high), index))
