"""Reads the catalogue from the suite, and words it for a terminal or for the docs."""

from __future__ import annotations

import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

from multirank import folders, suite_run
from multirank.corpus import catalogue
from multirank.corpus.entries import Entry, Way

_UNPROVEN = "not yet proven"
_HEAD = """# The catalogue

Every bug that the suite knows, from `multirank bugs --all --markdown`. Without those options it
lists the bugs of the installed versions. [The reports](reports.md) says how a range is proven.

| report | what breaks | needs | range | first fixed | workaround |
| --- | --- | --- | --- | --- | --- |
"""


def read(pytest_args: Sequence[str]) -> list[Entry]:
    with tempfile.TemporaryDirectory(prefix="multirank-bugs-") as folder:
        path = Path(folder, "catalogue.json")
        options = ["--collect-only", f"--multirank-catalogue={path}", *pytest_args]
        suite_run.quietly("multirank.corpus.collecting", options)
        return catalogue.read(path)


def update() -> None:
    """Writes the two files that are made from the markers."""
    page, found = folders.clone() / "docs" / "catalogue.md", read([])
    catalogue.path().write_text(catalogue.as_stored(found), "utf-8")
    page.write_text(as_markdown(found) + "\n", "utf-8")
    catalogue.load.cache_clear()


def as_text(entry: Entry) -> str:
    lines = [
        f"{entry.id}  {entry.link}" + ("" if entry.proven else f"  ({_UNPROVEN})"),
        entry.breaks or f"See {entry.file}.",
        f"workaround: {entry.workaround or 'none known'}",
        f"first fixed: {_first_fixed(entry)}",
    ]
    wrapped = (
        textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    ")
        for line in lines[1:]
    )
    return "\n".join([lines[0], *wrapped])


def as_markdown(found: Sequence[Entry]) -> str:
    """Links lead from the folder docs."""
    rows = (
        (
            f"[{entry.id}]({entry.link.removeprefix('docs/')})",
            f"{entry.breaks} ([test](../{entry.file}))",
            " or ".join(dict.fromkeys(map(_needs, entry.ways))),
            " or ".join(f"`{text}`" for text in entry.ranges)
            + ("" if entry.proven else f", {_UNPROVEN}"),
            _first_fixed(entry),
            entry.workaround or "none known",
        )
        for entry in found
    )
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return _HEAD + "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def _first_fixed(entry: Entry) -> str:
    return " or ".join(entry.fixed_in) or "none yet"


def _needs(way: Way) -> str:
    words = " ".join("|".join(either) for either in way.needs)
    return ", ".join(filter(None, [words and f"`{words}`", way.provided]))
