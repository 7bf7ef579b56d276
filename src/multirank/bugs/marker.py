"""A known bug as one value, and the `known_bug` marker that puts it on a test."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from multirank import recipe, suite
from multirank.base.failure import Failure
from multirank.bugs import ranges, signature

if TYPE_CHECKING:
    import pytest

T = TypeVar("T")
HELP = (
    "known_bug(id, when=, match=None, mismatch=None, where=None, device=None, seen_on=None): the "
    "test fails with this signature on these versions, and any other outcome is a failure"
)
REPORTED = re.compile(r"(?P<repo>[A-Za-z0-9][\w.-]*/[\w.-]+)#(?P<number>[1-9][0-9]*)")
UNREPORTED = re.compile(r"unreported/[a-z0-9]+(-[a-z0-9]+)*")

Device = Literal["cpu", "cuda"]
State = Literal["open", "fixed", "by design", "feature request", "closed", "unreported", "unknown"]
Pattern = str | re.Pattern[str]


@dataclass(frozen=True)
class Upstream:
    """What upstream says of a report."""

    state: State = "unknown"
    read: str = ""
    """The day on which the thread was read, or looked for."""
    note: str = ""

    @property
    def in_words(self) -> str:
        return "a feature request" if self.state == "feature request" else self.state

    @property
    def is_no_defect(self) -> bool:
        return self.state in ("by design", "feature request")


@dataclass(frozen=True)
class Sign:
    """How a bug shows in a job's log. Both patterns are as a bug's own."""

    match: str = ""
    where: str = ""
    """Given for a message that other faults have too."""
    hints: bool = True
    """Whether such a message, without its frames, is still worth a "possibly"."""
    sure: bool = True
    """False where other faults give the same message from the same frames."""


@dataclass(frozen=True)
class Bug:
    """docs/writing-tests.md describes each field. `but` gives another way in which it shows."""

    id: str
    _: KW_ONLY
    when: str | Sequence[str] | None = None
    """None for a report that no release shows, which is in the catalogue and on no test."""
    match: Pattern | None = None
    mismatch: Mapping[str, Any] | None = None
    where: Pattern | None = None
    device: Device | None = None
    seen_on: Device | Sequence[Device] | None = None
    # The others change no verdict.
    about: str = ""
    workaround: str = ""
    also: Sequence[str] = ()
    """Other reports of it."""
    needs: str = ""
    provided: str = ""
    upstream: Sequence[str] | None = None
    in_logs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None
    only: str = ""
    """What more than `needs` it takes in the suite's own small models, in the same words."""
    models: str = ""
    """The architectures that have it, by transformers' names."""

    def but(self, **changes: Any) -> Bug:
        return dataclasses.replace(self, **changes)

    def is_met_by(self, job: recipe.Recipe) -> bool:
        return job.has(f"{self.needs} {self.only}")

    @functools.cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        if self.when is None:
            return ()
        try:
            found = tuple(map(ranges.parse, _checked("", _listed(self.when), list[str])))
        except ValueError as error:
            raise ValueError(f"when: {str(error).removeprefix(': ')}") from None
        for name in {canonicalize_name(r.name) for r in found}:
            same = [r for r in found if canonicalize_name(r.name) == name]
            if ranges.is_empty([bound for r in same for bound in r.specifier]):
                raise ValueError(f"when: no version of {name} satisfies all of {self.when!r}")
        return found

    @property
    def range(self) -> str:
        return ranges.describe(self.requirements)

    @functools.cached_property
    def proven_on(self) -> list[Device]:
        given = ["cpu", "cuda"] if self.seen_on is None else _listed(self.seen_on)
        return _checked("seen_on", given, list[Device])

    @functools.cached_property
    def numbers(self) -> signature.Signature | None:
        return None if self.mismatch is None else signature.parse(self.mismatch)

    @functools.cached_property
    def status(self) -> Upstream:
        if self.upstream is None:
            return Upstream()
        words = _checked("upstream", self.upstream, list[str])
        state, day = _checked("upstream", words[:2], tuple[State, datetime.date])
        return Upstream(state, day.isoformat(), " ".join(words[2:]))

    @functools.cached_property
    def signs(self) -> list[Sign]:
        """What `in_logs` leaves out is as on a test."""
        patterns = {"match": self.match, "where": self.where}
        own = {name: re.compile(value).pattern for name, value in patterns.items() if value}
        found = []
        for given in _listed({} if self.in_logs is None else self.in_logs):
            keys = Literal["match", "where", "hints", "sure"]
            given = _checked("in_logs", given, dict[keys, Any])
            signature.check_patterns("in_logs: ", given.get("match"), given.get("where") or None)
            found.append(_checked("in_logs", own | given, Sign))
        return [sign for sign in found if sign.match]

    def fits(self, failure: Failure) -> bool:
        if failure.broken:
            return False
        if self.numbers and failure.mismatch and self.numbers.fits(failure.mismatch):
            return True
        if self.match is None or not any(re.search(self.match, text) for text in failure.errors):
            return False
        return self.where is None or any(re.search(self.where, at) for at in failure.places)

    def check(self) -> None:
        """Raises ValueError, with the cause, for a malformed one."""
        is_text = isinstance(self.id, str)
        if not (is_text and (REPORTED.fullmatch(self.id) or UNREPORTED.fullmatch(self.id))):
            raise ValueError(
                f"the id {self.id!r} is neither 'owner/repo#N' nor 'unreported/short-name'"
            )
        if self.when is not None and self.match is None and self.mismatch is None:
            raise ValueError("match must be a regular expression, unless mismatch is given")
        if self.match is None and self.where is not None:
            raise ValueError("where narrows match, which is missing")
        signature.check_patterns("", self.match, self.where)
        _checked("device", self.device, Device | None)  # type: ignore[arg-type]
        _checked("also", self.also, list[str])
        for name in ("about", "workaround", "needs", "provided", "only", "models"):
            _checked(name, getattr(self, name), str)
        for name in ("needs", "only"):
            try:
                recipe.needs(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if "!" in self.needs:
            raise ValueError("needs says what a job has: put what it must lack into only")
        _ = self.requirements, self.proven_on, self.numbers, self.status, self.signs


def expect(*bugs: Bug) -> list[pytest.MarkDecorator]:
    """The markers for a test that meets these."""
    import pytest

    return [pytest.mark.known_bug(bug) for bug in bugs]


def bugs_of(item: pytest.Item) -> list[Bug]:
    return [parse(mark.args, mark.kwargs) for mark in item.iter_markers("known_bug")]


def parse(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bug:
    """A marker holds a `Bug`, or the arguments of one. Raises ValueError, with the cause."""
    if len(args) == 1 and isinstance(args[0], Bug) and not kwargs:
        bug = args[0]
    else:
        try:
            inspect.signature(Bug).bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(str(error)) from None
        bug = Bug(*args, **kwargs)
    bug.check()
    if not bug.requirements:
        raise ValueError("when is missing or empty: give the versions that have the bug")
    return bug


def link(bug_id: str) -> str:
    """The upstream report, or from the suite's root the page that stands in for one."""
    if found := REPORTED.fullmatch(bug_id):
        return f"https://github.com/{found['repo']}/issues/{found['number']}"
    return suite.UNREPORTED.format(bug_id)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _checked(name: str, value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}, in {value!r}") from None
