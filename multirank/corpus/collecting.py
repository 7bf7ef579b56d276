"""A pytest plugin that turns collected tests into the catalogue. `updating` loads it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from multirank.bugs import facts
from multirank.bugs.marker import KnownBug
from multirank.corpus import building, catalogue, entries
from multirank.corpus.entries import Entry
from multirank.session import collection

Marked = Sequence[tuple[pytest.Item, KnownBug]]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--multirank-catalogue", type=Path, metavar="FILE")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """-k chooses the bugs, but each is described from all of its tests."""
    marked, unmarked = defaultdict(list), {}
    for item in items:
        for bug in collection.bugs_of(item):
            marked[bug.id].append((item, bug))
    yield
    for item in items:
        if declared := getattr(getattr(item, "module", None), "WITHOUT_RANGE", None):
            unmarked[declared["id"]] = _unmarked_entry(item, **declared)
    chosen = {bug.id for item in items for bug in collection.bugs_of(item)}
    found = unmarked | {bug_id: _entry(bug_id, marked[bug_id]) for bug_id in chosen}
    stored = catalogue.as_stored(sorted(found.values(), key=entries.order))
    config.option.multirank_catalogue.write_text(stored)


def _entry(bug_id: str, marked: Marked) -> Entry:
    own = [(item, text) for item, bug in marked if (text := _about(item, bug))]
    item, about = own[0] if own else (marked[0][0], "")
    return building.entry(bug_id, about, _file(item), [bug for _, bug in marked])


def _unmarked_entry(item: pytest.Item, id: str, **declared: object) -> Entry:
    try:
        return building.entry(id, _docstring(item), _file(item), [], facts.parse(**declared))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{_file(item)}: WITHOUT_RANGE: {error}") from None


def _about(item: pytest.Item, bug: KnownBug) -> str:
    return bug.about or (_docstring(item) if entries.is_about(_docstring(item), bug.id) else "")


def _docstring(item: pytest.Item) -> str:
    return getattr(item, "module", None).__doc__ or ""


def _file(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[0]
