"""At collection: checks each `known_bug` marker, and turns feature words into markers."""

from __future__ import annotations

import pytest

from multirank.base import installed
from multirank.bugs import marker, ranges
from multirank.bugs.marker import Bug
from multirank.plugin import options

_WARNED = pytest.StashKey[set[str]]()


def features_of(item: pytest.Item) -> list[str]:
    return [word for word in options.features(item.config) if item.get_closest_marker(word)]


def starts_ranks(item: pytest.Item) -> bool:
    return not {"torchrun", "session_torchrun"}.isdisjoint(getattr(item, "fixturenames", ()))


def uses_multirank(item: pytest.Item) -> bool:
    return starts_ranks(item) or item.get_closest_marker("known_bug") is not None


def review(collector: pytest.Collector, report: pytest.CollectReport) -> None:
    """Makes the report a collection error if any of its tests has a malformed marker."""
    if report.skipped and collector.config.option.multirank_no_skips:
        assert isinstance(report.longrepr, tuple)
        report.outcome = "failed"
        report.longrepr = f"--multirank-no-skips: {report.longrepr[2]}"
    features = options.features(collector.config)
    problems = []
    for item in report.result:
        if not isinstance(item, pytest.Item):
            continue
        words = item.name.partition("[")[2].removesuffix("]").split("-")
        for word in features.keys() & words:
            item.add_marker(word)
        try:
            for bug in marker.bugs_of(item):
                ranges.locate(bug.requirements, installed.version)
                _warn_of_missing_packages(item, bug)
        except (ValueError, pytest.PytestWarning) as error:  # a warning raises under -W error
            problems.append(f"{item.nodeid}: known_bug: {error}")
    if problems:
        report.outcome, report.longrepr, report.result = "failed", "\n".join(problems), []


def _warn_of_missing_packages(item: pytest.Item, bug: Bug) -> None:
    warned = item.config.stash.setdefault(_WARNED, set())
    for name in {requirement.name for requirement in bug.requirements} - warned:
        if installed.version(name) is None:
            warned.add(name)
            text = (
                f"known_bug {bug.id} on {item.nodeid} names the package {name!r}, which is not "
                "installed, so the bug is out of range. Is the name misspelt?"
            )
            item.warn(pytest.PytestWarning(text))
