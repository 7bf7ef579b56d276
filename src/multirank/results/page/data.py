"""What the page's scripts are given. Each list of cells has one for every run, newest first."""

from __future__ import annotations

import dataclasses
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from multirank import recipe
from multirank.bugs import logs, marker
from multirank.bugs.entries import Entry
from multirank.results import condensed, diff, families, headings, jobs, links, matrix, origin, text
from multirank.results.record import NOT_FINITE, Record, Run, Setting

_FEW_RUNS, _FEW_RELEASES = 12, 3


class Shown(NamedTuple):
    verdict: str
    device: str | None
    bugs: tuple[tuple[str, str, str], ...]
    """Each with its state and its ranges."""
    signature: str
    failure: str
    skip: str
    size: float
    rerun: str
    allowed: tuple[tuple[str, str], ...]
    """Each kind of comparison, with its tolerance."""
    notes: tuple[str, ...]


def of(given: Sequence[Run]) -> dict[str, Any]:
    runs = [condensed.of(run) for run in headings.in_order(given)[::-1]]
    features = dict(sorted(matrix.features(runs).items()))
    # Most results are alike from run to run, so each is stored once, and cells hold its number.
    outcomes: dict[Shown, int] = defaultdict(itertools.count().__next__)
    cells, gaps = [], []
    for run in runs:
        distinct = {id(record): record for record in run.records.values()}
        rerun = _rerun(run)
        numbers = {key: outcomes[_outcome(record, rerun)] for key, record in distinct.items()}
        cells.append([numbers.get(id(run.records.get(name)), -1) for name in features])
        gaps.append([run.gaps.get(name, "") for name in features])
    tests = [
        {"id": name, "quoted": shlex.quote(name), "features": words, "cells": row, "gaps": off}
        | _job(jobs.of(name))
        for (name, words), row, off in zip(
            features.items(), zip(*cells, strict=True), zip(*gaps, strict=True), strict=True
        )
    ]
    bugs = matrix.bug_rows(runs)
    kinds = recipe.KINDS if any(row.entry for row in bugs) else {}
    main = headings.main_runs(runs)
    # The nights of a canary are all of one or two releases, and are there to be compared.
    is_crowded = len(runs) > _FEW_RUNS and len(main) > _FEW_RELEASES
    return {
        "runs": [
            {
                "heading": heading,
                "device": run.setting.device,
                "complete": run.complete,
                "partial": is_partial,
                "main": not is_crowded or any(run is one for one in main),
                "days": origin.days(run.records.values()),
                "about": matrix.describe(run),
            }
            for run, heading, is_partial in zip(
                runs, headings.of(runs), matrix.are_partial(runs), strict=True
            )
        ],
        "words": {
            name: _word(kind, word)
            for kind, words in kinds.items()
            for name, word in words.items()
            if name not in recipe.GRIDS_OWN
        },
        "plain": jobs.PLAIN,
        "simulated": recipe.SIMULATED.split("|"),
        "families": families.table({jobs.of(name).model for name in features if kinds} - {""}),
        "names": {"noise": families.NOISE, "sparse": families.SPARSE},
        "logs": {
            "rank": logs.RANK,
            "frame": logs.FRAME,
            "raised": logs.RAISED,
            "library": logs.LIBRARY,
            "header": logs.HEADER,
        },
        "parallelisms": recipe.PARALLELISMS,
        "growth": diff.GROWTH,
        "bugs": [_bug(row, runs) for row in bugs],
        "outcomes": list(map(_as_data, outcomes)),
        "tests": tests,
    }


def _job(job: jobs.Job) -> dict[str, Any]:
    return {"words": " ".join(sorted(job.words)), "model": job.model, "whole": job.is_described}


def _word(kind: str, word: recipe.Word) -> dict[str, str]:
    rules = ("meaning", "otherwise", "implies", "unless", "beside")
    return {"kind": kind, **{name: getattr(word, name) for name in rules}}


def _bug(row: matrix.BugRow, runs: Sequence[Run]) -> dict[str, Any]:
    page = links.page_of(row.id)
    return {
        "id": row.id,
        "link": marker.link(row.id) if marker.REPORTED.fullmatch(row.id) else "",
        "report": text.plain(page.read_text("utf-8", "replace")) if page else "",
        "ranges": row.ranges,
        "error": text.signature(row.error),
        "cells": row.cells,
        "entry": row.entry and _entry(row.entry, runs),
    }


def _entry(entry: Entry, runs: Sequence[Run]) -> dict[str, Any]:
    upstream = entry.upstream
    read = upstream.read and f" (read on {upstream.read})"
    return {
        "breaks": entry.breaks,
        "workaround": entry.workaround or "none known",
        "aliases": entry.aliases,
        "fixed": " or ".join(entry.fixed_in) or "none yet",
        "ended": bool(entry.fixed_in),
        "upstream": upstream.in_words + read + (upstream.note and f": {upstream.note}"),
        "signs": list(map(dataclasses.asdict, entry.signs)),
        "ways": [
            {
                "needs": way.needs,
                "provided": way.provided,
                "models": way.models,
                "holds": [matrix.holds(way.when, run) for run in runs],
            }
            for way in entry.ways
        ],
    }


def _outcome(record: Record, rerun: str) -> Shown:
    whens = defaultdict(list)
    for bug in record.bugs:
        whens[bug.id].append(bug.when)
    bugs = tuple((i, matrix.bug_state(record, i), " or ".join(whens[i])) for i in sorted(whens))
    if not record.rerun and record.device:
        rerun = f"{rerun} --multirank-device={shlex.quote(record.device)}"
    else:
        rerun = record.rerun
    return Shown(
        record.verdict,
        record.device,
        bugs,
        record.signature,
        record.failure,
        record.skip_reason,
        record.mismatch_size,
        rerun,
        tuple((kind, f"{tolerance:.2g}") for kind, (_, tolerance) in record.gaps.items()),
        tuple(_notes(record)),
    )


def _notes(record: Record) -> Iterator[str]:
    if record.date:
        yield text.plain(f"run on {origin.days([record])}, from {origin.commits([record])}")
    if record.shared_gpus:
        yield "its ranks shared GPUs"
    if record.standins:
        yield text.plain(f"stand-ins: {'; '.join(record.standins)}")
    if record.reruns:
        yield f"this is the outcome of attempt {record.reruns + 1}"


def _rerun(run: Run) -> str:
    """For the records of a sweep, which leaves the command out. The device is still to come."""
    setting, options = run.setting, ["--multirank-launch=cold"]
    options += [f"--multirank-nproc={setting.nproc}"] * (setting.nproc != Setting.nproc)
    options += [f"--multirank-seed={setting.seed}"] * bool(setting.seed)
    command = "multirank run" if matrix.is_of_the_suite(run.records) else "pytest"
    return f"{command} {condensed.NAME} {shlex.join(options)}"


def _as_data(outcome: Shown) -> dict[str, Any]:
    optional = {
        "device": outcome.device,
        "signature": text.plain(outcome.signature),
        "gist": outcome.verdict != "known" and diff.gist(outcome.signature),
        "failure": text.plain(outcome.failure),
        "skip": text.plain(outcome.skip),
        "size": outcome.size if abs(outcome.size) < NOT_FINITE else NOT_FINITE,
        "rerun": outcome.rerun and outcome.rerun.split(condensed.NAME),
        "allowed": outcome.allowed,
        "notes": outcome.notes,
    }
    given = {name: value for name, value in optional.items() if value}
    return {"verdict": outcome.verdict, "bugs": outcome.bugs, **given}
