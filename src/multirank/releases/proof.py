"""Decides whether runs on many releases prove a file's markers, and with which ranges."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from multirank.bugs import ranges, verdicts
from multirank.bugs.verdicts import SHOWN
from multirank.releases import evidence
from multirank.results import text
from multirank.results.record import BugResult, Record, Run

Marker = tuple[str, str]
"""A bug's id, and the range that the marker had during the runs."""

_UNEXPLAINED = ("new", "changed", "error")


@dataclass
class Proof:
    refusals: list[str] = field(default_factory=list)
    shown_on: dict[Marker, list[str]] = field(default_factory=dict)
    corrections: dict[Marker, list[str]] = field(default_factory=dict)
    """The range that agrees with the runs, for each marker whose own doesn't."""


def is_in(test: str, name: str) -> bool:
    return test.partition("::")[0] == name


def of_file(runs: Mapping[str, Run], name: str) -> dict[str, Run]:
    return {
        release: dataclasses.replace(
            run, records={k: r for k, r in run.records.items() if is_in(k, name)}
        )
        for release, run in runs.items()
    }


def weigh(runs: Mapping[str, Run]) -> Proof:
    """`runs` hold the tests of one file, by the name of the release set."""
    proof, gathered = Proof(list(_unexplained(runs))), evidence.gather(runs)
    records = [record for run in runs.values() for record in run.records.values()]
    markers = sorted({(bug.id, bug.when) for record in records for bug in record.bugs})
    if not markers:
        proof.refusals.append("no test of it with a known_bug marker ran")
    for bug_id, when in markers:
        found = gathered[bug_id, when]
        if not found.shown:
            proof.refusals.append(f"{bug_id} ({when}) never failed with its signature")
            continue
        proof.shown_on[bug_id, when] = list(found.shown)
        if not any(_has_control(runs[name], bug_id) for name in found.shown):
            proof.refusals.append(f"{bug_id} has no control that passes on a release that shows it")
        if _agrees(when, found):
            continue
        if proposal := evidence.propose(found, evidence.packages_of(when)):
            proof.corrections[bug_id, when] = proposal
        else:
            proof.refusals.append(
                f"no one range fits {bug_id}: it shows on {', '.join(found.shown)} and not on "
                f"{', '.join(found.absent)}; give each stretch or each case a marker of its own"
            )
    return proof


def corrected(marker: Marker, corrections: Mapping[Marker, list[str]]) -> str:
    if marker not in corrections:
        return marker[1]
    return ranges.describe(map(ranges.parse, corrections[marker]))


def judged_again(record: Record, run: Run, corrections: Mapping[Marker, list[str]]) -> Record:
    """The verdict that the same outcome gets under the corrected ranges."""
    whens = [corrected((bug.id, bug.when), corrections) for bug in record.bugs]
    places = [ranges.locate(ranges.parse_described(w), run.setting.versions.get) for w in whens]
    if record.verdict not in ("passed", "fixed", *SHOWN):
        verdict, each = record.verdict, [bug.verdict for bug in record.bugs]
    elif record.verdict in SHOWN:
        verdict, each = verdicts.on_failure([bug.verdict in SHOWN for bug in record.bugs], places)
    else:
        verdict, each = verdicts.on_pass([True] * len(places), places)
    bugs = [
        BugResult(bug.id, when, own)
        for bug, when, own in zip(record.bugs, whens, each, strict=True)
    ]
    judged = dataclasses.replace(record, verdict=verdict, bugs=bugs)
    return judged if judged.has_failed else dataclasses.replace(judged, failure="")


def _agrees(when: str, found: evidence.Evidence) -> bool:
    """A range that starts at 0 is the skeleton's, and claims releases that were never run."""
    parsed = ranges.parse_described(when)
    if any(bound.version == "0" for requirement in parsed for bound in requirement.specifier):
        return False
    return all(
        ranges.locate(parsed, versions.get).inside == wanted
        for wanted, sets in ((True, found.shown), (False, found.absent))
        for versions in sets.values()
    )


def _has_control(run: Run, bug_id: str) -> bool:
    return any(
        record.verdict == "passed" and all(bug.id != bug_id for bug in record.bugs)
        for record in run.records.values()
    )


def _unexplained(runs: Mapping[str, Run]) -> Iterator[str]:
    for name, run in runs.items():
        if not run.complete:
            yield f"the run on {name} is incomplete"
        for record in run.records.values():
            if record.verdict in _UNEXPLAINED:
                case = record.id.partition("::")[2] or record.id
                yield f"on {name}, {case} fails some other way: {text.line(record.signature)}"
