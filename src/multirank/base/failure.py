"""A failure as plain data: what crosses from a rank to pytest, and what a signature is tried on."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from multirank.base import chains

_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line \d+,? in (?P<function>[^\n]+)')
# Dynamo and others paste tracebacks into their messages: a frame's line, then the lines of source
# and carets indented below it. `[rank0]:` is the prefix that torch gives to such lines on stderr.
_QUOTED_SOURCE = re.compile(
    r'^(?P<frame>(?P<prefix>(?:\[rank\d+\]:)?)[ \t|]*File "[^"\n]+", line \d+, in [^\n]*)'
    r'(?:\n(?P=prefix)(?: *\|)? {4,}(?! *File ")[^\n]*)+',
    re.MULTILINE,
)


@dataclass(frozen=True)
class Failure:
    errors: list[str]
    """`Type: message` of the exception, then of all that Python prints with it, without source."""
    places: list[str] = field(default_factory=list)
    """The file and the function of each frame."""
    broken: bool = False
    """The test never got to its subject (a failed import or launch), so no bug can explain it."""
    mismatch: dict[str, Any] | None = None
    """What a `Mismatch` found: its `as_data()`."""
    not_checked: str = ""
    """The reason of a `NotChecked`."""
    quoted: dict[str, list[str]] = field(default_factory=dict)
    """For each of `errors` that is a test's assertion, the text that it only quotes."""
    parts: list[Failure] = field(default_factory=list)
    """See `to_explain`; empty where that is the failure itself."""

    @property
    def to_explain(self) -> list[Failure]:
        """What signatures are tried on: one for each member of a group, each with its causes alone.

        An exception that the test had handled is in none of them.
        """
        return [replace(p, broken=p.broken or self.broken) for p in self.parts] or [self]

    @classmethod
    def from_exception(cls, error: BaseException) -> Failure:
        whole = _joined([_alone(link) for link in chains.printed(error)])
        parts = [part for strand in chains.strands(error) for part in _of_strand(strand)]
        whole = replace(whole, broken=any(part.broken for part in parts))
        return whole if parts == [whole] else replace(whole, parts=parts)

    @classmethod
    def from_text(cls, text: str, *, broken: bool = False) -> Failure:
        """For a death or a hang, where all that is left is stderr and dumped stacks."""
        places = [place for match in _FRAME.finditer(text) for place in match.groups()]
        return cls([_without_source(text)], list(dict.fromkeys(places)), broken)


_SCAFFOLDING = ("_pytest.", "pluggy.", "multirank.")


def describe(error: BaseException) -> str:
    """`Type: message`, as the last line of a traceback has it."""
    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    try:
        message = str(error)
    except Exception:
        message = "<str() of the exception failed>"
    return f"{name}: {message}" if message else name


def _without_source(text: str) -> str:
    return _QUOTED_SOURCE.sub(r"\g<frame>", text)


def _carried(link: BaseException) -> Failure | None:
    carried = getattr(link, "multirank_failure", None)
    return carried if isinstance(carried, Failure) else None


def _alone(link: BaseException) -> Failure:
    carried = _carried(link)
    if carried and (hasattr(link, "rank") or not isinstance(link, AssertionError)):
        return carried  # its frames are those of a rank
    places = [
        place
        for frame, _ in traceback.walk_tb(link.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(_SCAFFOLDING)
        for place in (frame.f_code.co_filename, frame.f_code.co_name)
    ]
    # The code that dynamo was tracing never ran, so it has no frame in the traceback.
    traced = getattr(link, "real_stack", None) or ()
    places += [place for frame in traced for place in (frame.filename, frame.name)]
    if carried:
        return replace(carried, places=[*carried.places, *places])
    text = _without_source(describe(link))
    quotations = chains.quoted_by(link, text)
    return Failure([text], places, quoted={text: quotations} if quotations else {})


def _of_strand(strand: list[BaseException]) -> Iterator[Failure]:
    """One failure, unless a link brings several from a rank."""
    broken = any(isinstance(link, ImportError) for link in chains.explicit(strand))
    own = next((n for n, link in enumerate(strand) if not chains.members(link)), 0)
    for links in itertools.product(*(_alone(link).to_explain for link in strand)):
        part = _joined(links)
        yield replace(part, broken=part.broken or broken, mismatch=links[own].mismatch)


def _joined(links: Sequence[Failure]) -> Failure:
    return Failure(
        errors=[error for link in links for error in link.errors],
        places=list(dict.fromkeys(place for link in links for place in link.places)),
        broken=any(link.broken for link in links),
        mismatch=links[0].mismatch,
        not_checked=links[0].not_checked,
        quoted={text: found for link in links for text, found in link.quoted.items()},
    )
