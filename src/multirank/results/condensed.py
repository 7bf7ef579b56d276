"""A run as the matrix needs it, small enough to pass between processes when there are many."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import operator
import os
import shlex
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from multirank.base import machine
from multirank.results import file
from multirank.results.record import Record, Run

NAME = "\0"
"""Stands for the test's quoted name in a rerun command. No command can hold this character."""
_WORTH_A_PROCESS = 4_000_000  # bytes of results
_AS_THEY_ARE = operator.attrgetter(
    *("verdict", "device", "signature", "failure", "skip_reason"),
    *("mismatch_size", "reruns", "shared_gpus", "commit", "commit_date"),
)


@dataclass
class Condensed(Run):
    """Tests that came out alike share one record, so only its key in `records` names a test."""

    gaps: dict[str, str]
    """Each test's gaps, which are never alike, between spaces. Its record has their tolerances."""


def of(run: Run) -> Condensed:
    if isinstance(run, Condensed):
        return run
    found = Condensed(run.setting, {}, run.complete, {})
    shared: dict[object, Record] = {}
    for name, record in run.records.items():
        rerun = record.rerun.replace(shlex.quote(name), NAME)
        gaps = [(kind, pair[0], pair[1]) for kind, pair in record.gaps.items() if len(pair) == 2]
        key = (
            _AS_THEY_ARE(record),
            rerun,
            record.date[:10],
            tuple(record.features),
            tuple(record.standins),
            *[(bug.id, bug.when, bug.verdict) for bug in record.bugs],
            *[(kind, tolerance) for kind, _, tolerance in gaps],
        )
        if (alike := shared.get(key)) is None:
            allowed = {kind: [0, tolerance] for kind, _, tolerance in gaps}
            alike = shared[key] = dataclasses.replace(record, id="", rerun=rerun, gaps=allowed)
        found.records[name] = alike
        if gaps:
            found.gaps[name] = " ".join([f"{gap:.2g}" for _, gap, _ in gaps])
    return found


def read(paths: Sequence[Path]) -> list[Condensed]:
    """Raises BadResults for the first file that is bad."""
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    workers = min(machine.cores(), len(paths), size // _WORTH_A_PROCESS)
    if workers < 2:
        return list(map(_read, paths))
    # An interrupt is left to this process, which reports it once.
    deaf = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), deaf) as pool:
        return list(pool.map(_read, paths))


def _read(path: Path) -> Condensed:
    return of(file.read(path))
