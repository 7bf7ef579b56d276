"""Reads and checks the arguments of a `known_bug` marker."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from multirank.bugs import facts, patterns, ranges, signature
from multirank.bugs.facts import Facts
from multirank.failure import Failure

DEVICES = ("cpu", "cuda")
HELP = (
    "known_bug(id, when=, match=None, mismatch=None, where=None, device=None, seen_on=None, "
    "about='', needs='', provided='', upstream=None, in_logs=None): the test fails with this "
    "signature on these versions, and any other outcome is a failure"
)

REPORTED = re.compile(r"(?P<repo>[A-Za-z0-9][\w.-]*/[\w.-]+)#(?P<number>[1-9][0-9]*)")
_UNREPORTED = re.compile(r"unreported/[a-z0-9]+(-[a-z0-9]+)*")


@dataclass(frozen=True)
class KnownBug:
    id: str
    when: tuple[Requirement, ...]
    match: re.Pattern[str] | None
    where: re.Pattern[str] | None
    device: str | None
    seen_on: tuple[str, ...]
    about: str = ""
    """For the catalogue, where no test file is about this bug."""
    mismatch: signature.Signature | None = None
    facts: Facts = field(default_factory=Facts)

    @property
    def range(self) -> str:
        return ranges.describe(self.when)

    def fits(self, failure: Failure) -> bool:
        if failure.broken:
            return False
        if self.mismatch and failure.mismatch and self.mismatch.fits(failure.mismatch):
            return True
        if self.match is None or not any(map(self.match.search, failure.errors)):
            return False
        return self.where is None or any(map(self.where.search, failure.places))


def link(bug_id: str) -> str:
    """The upstream report, or the page of this project that stands in for one."""
    if found := REPORTED.fullmatch(bug_id):
        return f"https://github.com/{found['repo']}/issues/{found['number']}"
    return f"docs/{bug_id}.md"


def parse(args: Sequence[Any], kwargs: Mapping[str, Any]) -> KnownBug:
    """Raises ValueError, with the cause, for a malformed marker."""
    try:
        inspect.signature(_known_bug).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return _known_bug(*args, **kwargs)


def _known_bug(
    id: object,
    *,
    when: object,
    match: object = None,
    mismatch: object = None,
    where: object = None,
    device: object = None,
    seen_on: object = None,
    about: object = "",
    needs: object = "",
    provided: object = "",
    upstream: object = None,
    in_logs: object = None,
) -> KnownBug:
    if not isinstance(id, str) or not (REPORTED.fullmatch(id) or _UNREPORTED.fullmatch(id)):
        raise ValueError(f"the id {id!r} is neither 'owner/repo#N' nor 'unreported/short-name'")
    if match is None and mismatch is None:
        raise ValueError("match must be a regular expression, unless mismatch is given")
    if match is None and where is not None:
        raise ValueError("where narrows match, which is missing")
    if device is not None and device not in DEVICES:
        raise ValueError(f"device={device!r} is neither 'cpu' nor 'cuda'")
    proven = DEVICES if seen_on is None else _strings("seen_on", seen_on, may_be_empty=True)
    if not set(proven) <= set(DEVICES):
        raise ValueError(f"seen_on={seen_on!r} may name only 'cpu' and 'cuda'")
    if not isinstance(about, str):
        raise ValueError(f"about must be text, not {about!r}")
    return KnownBug(
        id=id,
        when=_requirements(when),
        match=None if match is None else patterns.of_error("match", match),
        where=None if where is None else patterns.of_place("where", where),
        device=None if device is None else str(device),
        seen_on=proven,
        about=about,
        mismatch=None if mismatch is None else signature.parse(mismatch),
        facts=facts.parse(needs, provided, upstream, in_logs),
    )


def _requirements(when: object) -> tuple[Requirement, ...]:
    try:
        requirements = tuple(map(ranges.parse, _strings("it", when)))
    except ValueError as error:
        raise ValueError(f"when: {error}") from None
    for name in {canonicalize_name(r.name) for r in requirements}:
        same = [r for r in requirements if canonicalize_name(r.name) == name]
        if ranges.is_empty([bound for r in same for bound in r.specifier]):
            raise ValueError(f"when: no version of {name} satisfies all of {when!r}")
    return requirements


def _strings(name: str, value: object, *, may_be_empty: bool = False) -> tuple[str, ...]:
    values = (value,) if isinstance(value, str) else value
    if not isinstance(values, list | tuple) or not all(isinstance(v, str) for v in values):
        raise ValueError(f"{name} must be a string or a list of strings, not {value!r}")
    if not values and not may_be_empty:
        raise ValueError(f"{name} is empty")
    return tuple(values)
