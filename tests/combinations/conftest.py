"""Chooses the cells of the grid, cheapest first."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher

from fixtures import bugs
from fixtures.grid import cells, exploring, selecting
from multirank.base.failure import Failure
from multirank.bugs.marker import expect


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
        # The others are made too, so that the summary can say how many of them -k would have taken.
        marks = dict.fromkeys(listed("pairs"), (pytest.mark.left_out,))
        marks |= dict.fromkeys(drawn(metafunc.config.option), (pytest.mark.drawn,))
        marks |= dict.fromkeys(chosen, ())
        every = sorted(marks, key=lambda cell: (cell.cost, cell.name))
        metafunc.parametrize("cell", [case(cell, marks[cell]) for cell in every])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A bug's `only` was written for the listed cells. In another, its `needs` are enough."""
    try:
        return (yield)
    except Exception as error:
        if (cell := item.funcargs["cell"]) not in every_listed():
            for mark in expect(*bugs.unforeseen(cell.recipe, Failure.from_exception(error))):
                item.add_marker(mark)
        raise


def case(cell, marks):
    return pytest.param(cell, id=cell.name, marks=[*expect(*bugs.of_recipe(cell.recipe)), *marks])


def drawn(option):
    if not (count := option.multirank_explore):
        return []
    seed = option.multirank_explore_seed
    return exploring.draw(count, option.multirank_seed if seed is None else seed, every_listed())


def listed(size):
    return cells.read(Path(__file__).with_name(f"{size}.txt"))


@functools.cache
def every_listed():
    return {cell for size in ("smoke", "default", "pairs") for cell in listed(size)}


def named(name):
    try:
        cell = cells.parse(name)
    except ValueError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    if cell.name != name:
        raise pytest.Collector.CollectError(f"the cell {name} is named {cell.name}")
    return cell


def of_size(metafunc):
    size = metafunc.config.option.multirank_grid
    return [*listed("pairs"), *combinations(metafunc)] if size == "full" else listed(size)


def combinations(metafunc):
    around = KeywordMatcher.from_item(metafunc.definition)
    try:
        keyword = metafunc.config.option.keyword
        return list(selecting.combinations(keyword, lambda w: around(w) or w in "known_bug"))
    except ValueError as error:
        raise pytest.Collector.CollectError(str(error)) from None


def asked_for(config):
    """A cell outside the chosen size can be named too: in a test's id, in -k, or by --lf."""
    for argument in config.args:
        if found := re.search(r"::test_cell\[(.*)\]$", argument):
            yield named(found[1])
    failed = config.cache.get("cache/lastfailed", {}) if config.getoption("lf", False) else ()
    for word in re.findall(r"[\w-]+", " ".join([config.option.keyword, *failed])):
        with contextlib.suppress(ValueError):
            yield cells.parse(word)
