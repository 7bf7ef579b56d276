"""A pytest plugin that turns collected tests into the catalogue. `updating` loads it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest

from multirank.bugs import entries, marker
from multirank.bugs.marker import Bug
from multirank.catalogue import skeleton


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--multirank-catalogue", type=Path, metavar="FILE")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """-k chooses the bugs, but each is described from all of its tests."""
    bugs, files = defaultdict(list), defaultdict(list)
    for item in items:
        for bug in _bugs_of(item):
            bugs[bug.id].append(bug)
            files[bug.id].append(item.nodeid.partition("::")[0])
    yield
    chosen = {bug.id for item in items for bug in _bugs_of(item)}
    found = [entries.Entry.of(bugs[name], _own(name, files[name])) for name in chosen]
    config.option.multirank_catalogue.write_text(entries.as_stored(found))


def _bugs_of(item: pytest.Item) -> list[Bug]:
    """With the report of its file, if no release shows that."""
    declared = getattr(getattr(item, "module", None), "BUG", None)
    unmarked = [declared] if isinstance(declared, Bug) and declared.when is None else []
    return [*marker.bugs_of(item), *unmarked]


def _own(bug_id: str, files: list[str]) -> str:
    return next((file for file in files if f"/test_{skeleton.word_of(bug_id)}_" in file), files[0])
