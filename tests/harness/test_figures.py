"""What the manual says of the stored results and the catalogue, worked out again from them."""

import re

import pytest

from fixtures.grid import cells
from multirank import suite
from multirank.bugs import entries
from multirank.bugs.verdicts import SHOWN
from multirank.oracle import tolerances
from multirank.releases import sets
from multirank.results import file

ROOT = suite.root()
REPORTS = {f"{suite.REPORTS}/{path.name}" for path in (ROOT / suite.REPORTS).glob("test_*.py")}


def prose(name):
    return " ".join((ROOT / name).read_text().split())


@pytest.fixture(scope="module")
def runs():
    return {path.stem: file.read(path) for path in suite.stored_runs()}


@pytest.fixture(scope="module")
def minors(runs):
    """The run of each minor release of torch, by its minor number, oldest first."""
    names = [s.name for s in sets.read(ROOT / suite.RELEASE_SETS) if not ("-" in s.name or s.only)]
    return dict(sorted((int(name.split(".")[1]), runs[name]) for name in names))


def files_of(run):
    return {test.partition("::")[0] for test in run.records}


def test_all_reports_but_one_are_reproduced(runs):
    records = (record for run in runs.values() for record in run.records.values())
    shown = {r.id.partition("::")[0] for r in records if any(b.verdict in SHOWN for b in r.bugs)}
    (unproven,) = (entry for entry in entries.load().values() if not entry.proven)
    assert REPORTS - shown <= {unproven.file}
    assert f"### {unproven.id} " in prose("docs/what-is-tested.md")
    assert f"- {len(REPORTS) - 1} public reports are" in prose("README.md")


def test_the_counts_of_bugs(minors):
    known, newest = entries.load().values(), max(minors)
    unreported = sum(entry.id.startswith("unreported/") for entry in known)
    live = sum(bool(entry.triggers_on(minors[newest].setting.versions.get)) for entry in known)
    assert (
        f"has {len(known)} bugs. For {unreported} we found no upstream report. "
        f"Torch 2.{newest}, with the newest libraries, has {live} of them."
    ) in prose("README.md")
    silent = sum("silently" in entry.breaks for entry in known)
    assert f"- {silent} of the catalogue's bugs can do their harm silently" in prose("README.md")


def test_the_reports_ran_on_every_minor_release_and_every_mix(runs, minors):
    assert list(minors) == list(range(min(minors), max(minors) + 1))
    assert f"release of torch from 2.{min(minors)} to 2.{max(minors)}," in prose("README.md")
    for run in (*minors.values(), *(run for name, run in runs.items() if name.endswith("-mix"))):
        assert REPORTS - files_of(run) == set(), run.setting.versions


def test_the_releases_that_ran_the_whole_grid_and_those_that_ran_only_reports(minors):
    pairs = {cell.name for cell in cells.read(ROOT / "tests" / "combinations" / "pairs.txt")}
    page = prose("docs/releases.md")
    whole = re.search(r"\| Torch ([^|]*) \| All \| Every architecture, the grid `pairs`", page)[1]
    for minor in re.findall(r"2\.(\d+)", whole):
        ran = {test.rpartition("[")[2].removesuffix("]") for test in minors[int(minor)].records}
        assert pairs - ran == set(), f"torch 2.{minor}"
    bare = [minor for minor, run in minors.items() if files_of(run) <= REPORTS]
    assert f"| Torch 2.{bare[0]} to 2.{bare[-1]} | All | None. |" in page


def test_no_stored_result_is_a_failure(runs):
    assert [r.id for run in runs.values() for r in run.records.values() if r.has_failed] == []


def test_the_systems_that_were_tried(runs):
    settings = [run.setting for run in runs.values()]
    tried = {(s.machine, s.device, s.versions["python"].rpartition(".")[0]) for s in settings}
    assert tried == {("Linux x86_64", "cpu", "3.11")}, "the README and hardware.md name only these"
    assert "Linux on x86-64, on the CPU, with Python 3.11." in prose("README.md")


def test_the_table_of_tolerances():
    page = (ROOT / "docs" / "oracle.md").read_text()
    rows = re.findall(r"(?m)^\| ([a-z -]+)" + r" \| \S+ / (\S+)" * 3 + r" \|$", page)
    shown = {kind: tuple(map(float, allowed)) for kind, *allowed in rows}
    assert shown
    assert shown == {kind: tolerances.TOLERANCES[kind] for kind in shown}
