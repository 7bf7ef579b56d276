"""Keeps the failures of a test's subtests, which pytest reports before the test itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from multirank.bugs.verdicts import Judgement
from multirank.results.record import Record


@dataclass(frozen=True)
class Judged:
    record: Record
    judgement: Judgement


_RUNNING = pytest.StashKey[bool]()
_FAILED = pytest.StashKey[list[Judged]]()


@contextlib.contextmanager
def following(item: pytest.Item) -> Iterator[None]:
    """Around the test's call. A report that is made meanwhile is a subtest's."""
    item.stash[_RUNNING] = True
    try:
        yield
    finally:
        item.stash[_RUNNING] = False


def is_running(item: pytest.Item) -> bool:
    return item.stash.get(_RUNNING, False)


def keep(item: pytest.Item, failure: Judged) -> None:
    item.stash.setdefault(_FAILED, []).append(failure)


def take(item: pytest.Item) -> list[Judged]:
    """Forgets them, since a plugin may run the test again."""
    found, item.stash[_FAILED] = item.stash.get(_FAILED, []), []
    return found
