"""On which releases a job works, by the stored runs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from multirank.base import installed
from multirank.bugs.entries import Entry
from multirank.bugs.verdicts import SHOWN
from multirank.catalogue import listing
from multirank.recipe import Recipe
from multirank.results import headings, jobs
from multirank.results.record import Run


@dataclass(frozen=True)
class OnRelease:
    run: Run
    state: str
    bugs: dict[str, list[str]]
    """Those that make the plain job fail, each with the condition that its tests met."""
    passed: int
    failed: int
    """Of the tests that have the job's ingredients, and perhaps more."""

    def as_data(self) -> dict[str, object]:
        return {
            "versions": self.run.setting.versions,
            "device": self.run.setting.device,
            "state": self.state,
            "bugs": self.bugs,
            "passed": self.passed,
            "failed": self.failed,
        }


def of(
    recipe: Recipe, models: Collection[str], known: Sequence[Entry], runs: Sequence[Run]
) -> list[OnRelease]:
    """Newest first."""
    near = [entry for entry in known if entry.what_else(recipe, None, models) == []]
    found = []
    for run in reversed(runs):
        tests, on = list(jobs.tests_of(recipe, models, run)), run.setting.versions.get
        bugs = [entry for entry in near if entry.what_else(recipe, on, models) == []]
        plain = (record for record, is_plain in tests if is_plain)
        shown = {b.id for record in plain for b in record.bugs if b.verdict in SHOWN}
        met = [entry for entry in known if entry.id in shown]
        is_chance = not all(entry.has_its_ingredients(recipe) for entry in met)
        state = jobs.standing(tests, bool(bugs), is_chance)
        blamed = {
            entry.id: entry.what_else(recipe, on, models) or []
            for entry in (bugs or met) * (state == jobs.FAILS)
        }
        verdicts = [record.verdict for record, _ in tests if record.verdict != "skipped"]
        failed = sum(verdict in jobs.FAILED for verdict in verdicts)
        found.append(OnRelease(run, state, blamed, len(verdicts) - failed, failed))
    return found


def as_text(job: str, releases: Sequence[OnRelease]) -> str:
    """Neighbours that stand alike share a line."""
    devices = " and ".join(sorted({headings.device(one.run.setting) for one in releases}))
    lines = [f"{job}, and nothing more, in the stored runs on {devices}:"]
    for (state, bugs), alike in itertools.groupby(releases, lambda one: (one.state, one.bugs)):
        runs = [one.run for one in alike][::-1]
        spans = (_span(name, runs) for name in installed.PACKAGES)
        named = (bug + f" ({', '.join(more)})" * bool(more) for bug, more in bugs.items())
        blamed = f", with {' and '.join(named)}" * bool(bugs)
        lines.append(listing.wrapped(f"{state}{blamed}: {', '.join(filter(None, spans))}", "  "))
    return "\n".join(lines)


def _span(package: str, runs: Sequence[Run]) -> str:
    had = [version for run in runs if (version := run.setting.versions.get(package))]
    return f"{package} {' to '.join(dict.fromkeys([had[0], had[-1]]))}" if had else ""
