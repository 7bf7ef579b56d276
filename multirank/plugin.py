"""pytest's hooks and fixtures. Loading this imports no torch and starts no process."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from multirank.bugs import marker
from multirank.launch import placement
from multirank.launch.fixture import Torchrun
from multirank.launch.launcher import Launcher
from multirank.session import collection, judging, options, subtests
from multirank.session.tally import Tally

_LAUNCHER = pytest.StashKey[Launcher]()


@pytest.fixture
def torchrun(request: pytest.FixtureRequest) -> Torchrun:
    """Runs a function on fresh ranks: `torchrun(fn, *args, nproc=2, timeout=None, **kwargs)`."""
    return Torchrun(request.config.stash[_LAUNCHER], request.node)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    for word, meaning in options.features(config).items():
        config.addinivalue_line("markers", f"{word}: {meaning}")
    settings = options.settings(config)
    config.stash[_LAUNCHER] = launcher = Launcher(settings)
    config.add_cleanup(launcher.close)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Tally(config, settings), "multirank-tally")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    collection.review(collector, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    with subtests.following(item):
        return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so it sees what skip and xfail made
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    judging.apply(item, call, report, item.config.stash[_LAUNCHER])
    return report


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    xdists = yield
    if not config.getini("multirank_suite"):
        return xdists
    return min(xdists, placement.workers_that_fit(options.settings(config)))
