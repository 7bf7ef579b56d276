"""Words an entry of the catalogue: for a terminal, as data, or for the docs."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from collections.abc import Sequence

from multirank import suite
from multirank.bugs.entries import Entry

_UNPROVEN = "not yet proven"
_NO_RANGE = "none could be proven"
_HEAD = """# The catalogue

The suite knows {count} bugs. For upstream, {no_defect} of them are by design or feature requests;
they are here because they hurt all the same. [Known bugs](known-bugs.md) shows how to pick out
yours, and explains the columns. [The reports](what-is-tested.md) says how a range is proven.
`multirank bugs --update` writes this page.

| report | what breaks | needs | range | first fixed | workaround | upstream |
| --- | --- | --- | --- | --- | --- | --- |
"""


def as_text(entry: Entry, details: Sequence[str] = ()) -> str:
    lines = [
        entry.breaks or f"See {entry.file}.",
        *details,
        f"workaround: {entry.workaround or 'none known'}",
        f"range: {_range(entry, '')}",
        f"first fixed: {_first_fixed(entry)}",
        f"upstream: {_upstream(entry)}",
    ]
    return "\n".join([f"{entry.id}  {link(entry)}", *(wrapped(line, "  ") for line in lines)])


def in_brief(entry: Entry, condition: str, described: bool) -> str:
    lines = [wrapped(f"{entry.id}: {condition}")]
    if described:
        lines.append(
            wrapped(f"{entry.breaks} Workaround: {entry.workaround or 'none known'}", "    ")
        )
    return "\n".join(lines)


def as_data(entry: Entry) -> dict[str, object]:
    data = dataclasses.asdict(entry)
    return {key: value for key, value in data.items() if key not in ("marked", "signs")}


def as_markdown(found: Sequence[Entry]) -> str:
    """Links lead from the folder docs."""
    rows = (
        (
            f"[{entry.id}]({entry.link.removeprefix('docs/')})",
            f"{entry.breaks} ([test](../{entry.file}))",
            needs(entry, "`"),
            _range(entry, "`"),
            _first_fixed(entry),
            entry.workaround or "none known",
            _upstream(entry),
        )
        for entry in found
    )
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    no_defect = sum(entry.upstream.is_no_defect for entry in found)
    head = _HEAD.format(count=len(found), no_defect=no_defect)
    return head + "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def link(entry: Entry) -> str:
    """For a terminal: the page of an unreported bug as a path that opens from here."""
    if entry.link.startswith("https://"):
        return entry.link
    page = suite.root() / entry.link
    return min(os.path.relpath(page), str(page), key=len)


def needs(entry: Entry, quote: str = "") -> str:
    ways = []
    for way in entry.ways:
        words = " ".join("|".join(either) for either in way.needs)
        ways.append(", ".join(filter(None, [words and f"{quote}{words}{quote}", way.provided])))
    return "; or ".join(dict.fromkeys(ways))


def wrapped(line: str, indent: str = "") -> str:
    """Whole words only, so that an id or an option can be copied."""
    wrapper = textwrap.TextWrapper(100, indent, f"{indent}  ")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(line)


def _range(entry: Entry, quote: str) -> str:
    text = " or ".join(f"{quote}{one}{quote}" for one in entry.ranges)
    return (text if entry.proven else f"{text}, {_UNPROVEN}") if text else _NO_RANGE


def _first_fixed(entry: Entry) -> str:
    return " or ".join(entry.fixed_in) or "none yet"


def _upstream(entry: Entry) -> str:
    _, read, note = dataclasses.astuple(entry.upstream)
    return entry.upstream.in_words + (f": {note}" if note else "") + (f" ({read})" if read else "")
