"""Reads the catalogue from the suite's markers, which takes torch, and stores it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from multirank import folders, suite_run
from multirank.corpus import catalogue, listing
from multirank.corpus.entries import Entry


def collect(pytest_args: Sequence[str] = ()) -> list[Entry]:
    with tempfile.TemporaryDirectory(prefix="multirank-bugs-") as folder:
        path = Path(folder, "catalogue.json")
        options = [
            "--collect-only",
            "--multirank-architectures=all",
            f"--multirank-catalogue={path}",
            *pytest_args,
        ]
        suite_run.quietly("multirank.corpus.collecting", options)
        return catalogue.read(path)


def files(found: Sequence[Entry]) -> dict[Path, str]:
    """What is made from the markers, and what each must hold."""
    return {
        catalogue.path(): catalogue.as_stored(found),
        folders.clone() / "docs" / "catalogue.md": listing.as_markdown(found) + "\n",
    }


def update() -> list[Path]:
    """Returns the files that changed. Raises BadInput, and writes nothing, if it cannot collect."""
    wanted = files(collect())
    stale = [p for p, text in wanted.items() if not p.exists() or p.read_bytes() != text.encode()]
    for path in stale:
        path.write_bytes(wanted[path].encode())
    catalogue.load.cache_clear()
    return stale
