"""From a test's outcome and its markers to a verdict. docs/running.md has the table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from multirank.base.failure import Failure
from multirank.bugs import ranges
from multirank.bugs.marker import Bug

FAILING = ("regressed", "changed", "new", "fixed", "error")
SHOWN = ("known", "regressed")
"""The verdicts in which a bug failed with its signature."""
WORST_FIRST = (*FAILING, "known", "masked", "unconfirmed", "passed", "skipped")


@dataclass(frozen=True)
class Judgement:
    verdict: str
    bugs: list[tuple[Bug, str]]
    """Each marker with its own verdict."""

    def explain(self) -> str:
        """One line: the verdict, the bugs that it is about, and what to do."""
        about = [bug for bug, verdict in self.bugs if verdict == self.verdict]
        names = ", ".join(f"{bug.id} ({bug.range})" for bug in about)
        if self.verdict == "new" and about:
            return f"new: not the failure of {names}, which is out of range here"
        return f"{self.verdict}: " + _MEANINGS[self.verdict].format(names)


_MEANINGS = {
    "known": "{}",
    "fixed": "passes in the range of {}: close the range",
    "changed": "in the range of {}, but fails some other way",
    "regressed": "fails with the signature of {}, outside its range",
    "new": "no known bug explains this failure",
    "unconfirmed": "passes in the range of {}, which was proven on another device",
    "passed": "no failure",
}


def judge(
    bugs: Sequence[Bug], failure: Failure | None, lookup: ranges.Lookup, device: str
) -> Judgement:
    positions = [
        ranges.locate(bug.requirements, lookup)
        if bug.device in (None, device)
        else ranges.Position(False)
        for bug in bugs
    ]
    if failure is None:
        found = [on_pass([device in bug.proven_on for bug in bugs], positions)]
    else:
        fits = ([shows(part, bug) for bug in bugs] for part in failure.to_explain)
        found = [on_failure(each, positions) for each in fits]
    return worst([Judgement(v, list(zip(bugs, each, strict=True))) for v, each in found])


def shows(failure: Failure, bug: Bug) -> bool:
    """Whether the failure has the bug's signature, and not only in what an assertion quotes."""
    errors = []
    for text in failure.errors:
        quotations = failure.quoted.get(text, [])
        if bug.match and any(re.search(bug.match, quoted) for quoted in quotations):
            text = re.sub("|".join(map(re.escape, quotations)), "", text)
        errors.append(text)
    return bug.fits(replace(failure, errors=errors))


def worst(judgements: Sequence[Judgement]) -> Judgement:
    """Of the several failures of one test: it is `known` only if each of them is."""
    verdict = min((judgement.verdict for judgement in judgements), key=WORST_FIRST.index)
    columns = zip(*(judgement.bugs for judgement in judgements), strict=True)
    return Judgement(verdict, [min(c, key=lambda b: WORST_FIRST.index(b[1])) for c in columns])


def on_pass(proven_here: list[bool], positions: list[ranges.Position]) -> tuple[str, list[str]]:
    """The test's verdict and each marker's, from whether each range was proven on this device."""
    verdicts = [
        ("fixed" if proven else "unconfirmed") if at.inside and at.certain else "passed"
        for proven, at in zip(proven_here, positions, strict=True)
    ]
    return min(verdicts, key=WORST_FIRST.index, default="passed"), verdicts


def on_failure(fits: list[bool], positions: list[ranges.Position]) -> tuple[str, list[str]]:
    """The test's verdict and each marker's, from whether each signature fits."""
    pairs = list(zip(fits, positions, strict=True))
    known = [fit and (at.inside or not at.certain) for fit, at in pairs]
    if any(fits):
        verdict, shown = ("known", known) if any(known) else ("regressed", fits)
        return verdict, [
            verdict if it else "masked" if at.inside else "passed"
            for it, at in zip(shown, positions, strict=True)
        ]
    if any(at.inside for at in positions):
        return "changed", ["changed" if at.inside else "passed" for at in positions]
    return "new", ["new"] * len(pairs)
