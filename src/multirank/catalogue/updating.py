"""Reads the catalogue from the suite's markers, which takes torch, and stores it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from multirank import suite
from multirank.bugs import entries
from multirank.bugs.entries import Entry
from multirank.catalogue import listing


def collect(pytest_args: Sequence[str] = ()) -> list[Entry]:
    with tempfile.TemporaryDirectory(prefix="multirank-bugs-") as folder:
        path = Path(folder, "catalogue.json")
        options = [
            "--collect-only",
            "--multirank-architectures=all",
            f"--multirank-catalogue={path}",
            *pytest_args,
        ]
        suite.quietly("multirank.catalogue.collecting", options)
        return entries.read(path)


def files(found: Sequence[Entry]) -> dict[Path, str]:
    """What is made from the markers, and what each must hold."""
    return {
        entries.path(): entries.as_stored(found),
        suite.clone() / suite.CATALOGUE_PAGE: listing.as_markdown(found) + "\n",
    }


def update() -> list[Path]:
    """Returns the files that changed. Raises BadInput, and writes nothing, if it cannot collect."""
    wanted = files(collect())
    stale = [p for p, text in wanted.items() if not p.exists() or p.read_bytes() != text.encode()]
    for path in stale:
        path.write_bytes(wanted[path].encode())
    entries.load.cache_clear()
    return stale
