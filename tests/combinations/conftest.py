"""Chooses the cells of the grid, cheapest first."""

import contextlib
import re
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher
from known_bugs import RULES

from fixtures.grid import cells, selecting


@pytest.fixture
def seed(request):
    return request.config.option.multirank_seed


@pytest.fixture
def properties(request):
    """What a cell measured goes to the JUnit file, where scripts/noise reads it."""
    return request.node.user_properties


def pytest_generate_tests(metafunc):
    if "cell" in metafunc.fixturenames:
        chosen = {*of_size(metafunc), *asked_for(metafunc.config)}
        metafunc.parametrize(
            "cell",
            [
                pytest.param(
                    cell, id=cell.name, marks=[r.mark for r in RULES if r.applies_to(cell)]
                )
                for cell in sorted(chosen, key=lambda cell: (cell.cost, cell.name))
            ],
        )
    if "to_reduce" in metafunc.fixturenames:
        metafunc.parametrize("to_reduce", [named(metafunc.config.option.multirank_reduce)])


def named(name):
    try:
        return cells.parse(name)
    except ValueError as error:
        raise pytest.Collector.CollectError(str(error)) from None


def of_size(metafunc):
    size = metafunc.config.option.multirank_grid
    listed = cells.read(Path(__file__).with_name("smoke.txt" if size == "smoke" else "default.txt"))
    return [*listed, *combinations(metafunc)] if size == "full" else listed


def combinations(metafunc):
    around = KeywordMatcher.from_item(metafunc.definition)
    try:
        keyword = metafunc.config.option.keyword
        return list(selecting.combinations(keyword, lambda w: around(w) or w in "known_bug"))
    except ValueError as error:
        raise pytest.Collector.CollectError(str(error)) from None


def asked_for(config):
    """A cell outside the chosen size can be named too: in a test's id, or in -k."""
    for argument in config.args:
        if found := re.search(r"::test_cell\[(.*)\]$", argument):
            yield named(found[1])
    for word in config.option.keyword.split():
        with contextlib.suppress(ValueError):
            yield cells.parse(word)
