"""pytest's hooks and fixtures. Loading this imports no torch and starts no process."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from multirank.bugs import marker
from multirank.launch.driver.launcher import Launcher
from multirank.launch.gpus import placement
from multirank.plugin import collection, judging, options, subtests
from multirank.plugin.debugging import PostMortem, Timeouts
from multirank.plugin.fixture import RUNNING, Torchrun
from multirank.plugin.progress import Progress
from multirank.plugin.tally import Tally

_LAUNCHER = pytest.StashKey[Launcher]()


@pytest.fixture
def torchrun(request: pytest.FixtureRequest) -> Torchrun:
    """Runs a function on fresh ranks: `torchrun(fn, *args, nproc=2, timeout=None, **kwargs)`."""
    return Torchrun(request.config.stash[_LAUNCHER], request.node)


@pytest.fixture(scope="session")
def session_torchrun(request: pytest.FixtureRequest) -> Torchrun:
    """`torchrun`, for fixtures of any scope."""
    return Torchrun(request.config.stash[_LAUNCHER], request.session)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    for word, meaning in options.features(config).items():
        config.addinivalue_line("markers", f"{word}: {meaning}")
    chosen = options.chosen(config)
    config.stash[_LAUNCHER] = launcher = Launcher(chosen)
    config.add_cleanup(launcher.close)
    config.pluginmanager.register(Timeouts(launcher), "multirank-timeouts")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Tally(config, chosen), "multirank-tally")
        config.pluginmanager.register(Progress(config), "multirank-progress")


def pytest_sessionstart(session: pytest.Session) -> None:
    PostMortem.install(session.config, session.config.stash[_LAUNCHER])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    collection.review(collector, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    item.session.stash[RUNNING] = item
    try:
        return (yield)
    finally:
        item.config.stash[_LAUNCHER].release()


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
    return min(xdists, placement.workers_that_fit(options.chosen(config)))
