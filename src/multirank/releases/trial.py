"""One pytest run in another environment, followed as it goes."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from multirank.base import output
from multirank.releases.environments import Environment
from multirank.results import file
from multirank.results.record import Run

_PROGRESS_EVERY = 30


class NoResults(Exception):
    """pytest did not get as far as running tests. The text is the end of what it said."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.selected_nothing = status == pytest.ExitCode.NO_TESTS_COLLECTED


def run(
    environment: Environment,
    arguments: Sequence[str],
    *,
    here: bool,
    keep: Callable[[Run], object] = lambda so_far: None,
) -> Run:
    """`keep` is given what has finished: now and then, and on an interruption."""
    with tempfile.TemporaryDirectory(prefix="multirank-trial-") as folder:
        results, log = Path(folder, "results.jsonl"), Path(folder, "pytest.log")
        own = ["-q", "-p", "no:cacheprovider", f"--multirank-results={results}"]
        process = environment.pytest([*own, *arguments], log, here=here)
        try:
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_PROGRESS_EVERY)
                    break
                if so_far := _finished(results):
                    keep(so_far)
                    progress(f"  {len(so_far.records)} tests done")
        except BaseException:
            process.kill()
            process.wait()
            if so_far := _finished(results):
                keep(so_far)
                progress(f"  the results of {len(so_far.records)} tests are kept")
            raise
        if found := _finished(results):
            return found
        raise NoResults(output.tail(log, 8), process.returncode)


def _finished(results: Path) -> Run | None:
    with contextlib.suppress(file.BadResults):
        if (found := file.read(results)).records:
            return found
    return None


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
