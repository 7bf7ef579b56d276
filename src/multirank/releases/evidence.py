"""Sets what runs showed of each bug against its marker's range, and finds a range that agrees."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from multirank.base import installed
from multirank.bugs import ranges
from multirank.bugs.verdicts import SHOWN
from multirank.results.record import Run

Versions = Mapping[str, "str | None"]


@dataclass
class Evidence:
    """Of one marker. Sets where it was masked, or its tests skipped, are evidence of nothing."""

    shown: dict[str, Versions] = field(default_factory=dict)
    absent: dict[str, Versions] = field(default_factory=dict)


def gather(runs: Mapping[str, Run]) -> dict[tuple[str, str], Evidence]:
    """By the bug's id and the marker's range."""
    found: dict[tuple[str, str], Evidence] = defaultdict(Evidence)
    for name, run in runs.items():
        for record in run.records.values():
            shown = {bug.id for bug in record.bugs if bug.verdict in SHOWN}
            for bug in record.bugs:
                if bug.verdict in SHOWN:
                    found[bug.id, bug.when].shown[name] = run.setting.versions
                elif record.verdict in ("passed", "fixed") or bug.id in shown:  # in other words
                    found[bug.id, bug.when].absent[name] = run.setting.versions
    return found


def disagreements(runs: Mapping[str, Run]) -> Iterator[str]:
    wrong: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, run in runs.items():
        for bug in (bug for record in run.records.values() for bug in record.bugs):
            if bug.verdict in ("fixed", "regressed"):
                wrong[bug.id, bug.when][name] = bug.verdict
    evidence = gather(runs)
    for (bug_id, when), sets in sorted(wrong.items()):
        seen = ", ".join(f"{verdict} on {name}" for name, verdict in sets.items())
        yield f"{bug_id} ({when}) is {seen}\n  {_advice(evidence[bug_id, when], when)}"


def _advice(evidence: Evidence, when: str) -> str:
    if not evidence.shown:
        return "no set showed this bug, so no range agrees"
    proposal = propose(evidence, packages_of(when))
    if proposal is None:
        return "no one range agrees: it comes and goes, or differs between the marker's tests"
    return f"a range that agrees: when={proposal[0] if len(proposal) == 1 else proposal!r}"


def packages_of(when: str) -> list[str]:
    return [requirement.name for requirement in ranges.parse_described(when)]


def propose(evidence: Evidence, preferred: Sequence[str] = ()) -> list[str] | None:
    """Requirements, on as few packages as will do, that hold just where the bug was shown."""
    packages = [
        name
        for name in dict.fromkeys([*preferred, *installed.PACKAGES])
        if all(versions.get(name) for versions in evidence.shown.values())
    ]
    for count in range(1, len(packages) + 1):
        for chosen in itertools.combinations(packages, count):
            when = [_around_shown(name, evidence) for name in chosen]
            parsed = [ranges.parse(text) for text in when]
            if not any(ranges.locate(parsed, v.get).inside for v in evidence.absent.values()):
                return when
    return None


def _around_shown(package: str, evidence: Evidence) -> str:
    def versions(sets: Mapping[str, Versions]) -> list[Version]:
        texts = (found.get(package) for found in sets.values())
        return sorted(Version(ranges.version_of(package, text).public) for text in texts if text)

    shown, absent = versions(evidence.shown), versions(evidence.absent)
    first = _bound(shown[0], [version for version in absent if version < shown[0]])
    later = [version for version in absent if version > shown[-1]]
    return f"{package}>={first}" + (f",<{_bound(later[0], shown)}" if later else "")


def _bound(version: Version, before: Sequence[Version]) -> str:
    """A run stands for its minor release, unless one on the other side is of that release too."""
    if version.is_prerelease or any(other.release[:2] == version.release[:2] for other in before):
        return str(version)
    return f"{version.major}.{version.minor}"
