"""Makes a bug's entry from its markers and the text that is about it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from multirank.bugs import marker, merging
from multirank.bugs.facts import Facts, Sign, Upstream
from multirank.bugs.marker import KnownBug
from multirank.corpus import entries
from multirank.corpus.entries import Entry, Way

_ON_DEVICE = {None: "", "cpu": "on CPU", "cuda": "on GPUs"}


def entry(
    bug_id: str, about: str, file: str, bugs: Sequence[KnownBug], unmarked: Facts | None = None
) -> Entry:
    """`unmarked` is for a report that no release shows, and so no marker names."""
    facts = [unmarked] if unmarked else [bug.facts for bug in bugs]
    signs = (unmarked.in_logs or ()) if unmarked else [s for bug in bugs for s in _signs(bug)]
    breaks, workaround = entries.description(about)
    return Entry(
        id=bug_id,
        link=marker.link(bug_id),
        breaks=breaks,
        workaround=workaround,
        aliases=entries.aliases(about, bug_id),
        file=file,
        ranges=merging.merged(bug.range for bug in bugs),
        marked=sorted({bug.range for bug in bugs}),
        fixed_in=entries.fixed_in(bugs),
        proven=any(bug.seen_on for bug in bugs),
        upstream=next((fact.upstream for fact in facts if fact.upstream), Upstream()),
        ways=[Way("", list(map(list, unmarked.needs)), unmarked.provided)]
        if unmarked
        else _ways(bugs),
        signs=sorted({sign for sign in signs if sign.match}, key=repr),
    )


def _ways(bugs: Sequence[KnownBug]) -> list[Way]:
    whens: dict[tuple[tuple[tuple[str, ...], ...], str], list[str]] = {}
    for bug in bugs:
        provided = bug.facts.provided or _ON_DEVICE[bug.device]
        whens.setdefault((bug.facts.needs, provided), []).append(bug.range)
    return [
        Way(when, list(map(list, needs)), provided)
        for (needs, provided), described in sorted(whens.items())
        for when in merging.merged(described)
    ]


def _signs(bug: KnownBug) -> Iterator[Sign]:
    for given in [Sign("")] if bug.facts.in_logs is None else bug.facts.in_logs:
        match = given.match or (bug.match.pattern if bug.match else "")
        where = given.where or (bug.where.pattern if bug.where else "")
        yield dataclasses.replace(given, match=match, where=where)
