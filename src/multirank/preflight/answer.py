"""Trains the small job that stands for a real one, and says what came of it."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from multirank import suite
from multirank.base import installed
from multirank.base.errors import LaunchError, RankError
from multirank.base.failure import Failure
from multirank.bugs import entries, verdicts
from multirank.bugs.entries import Entry
from multirank.catalogue import listing, matching
from multirank.launch.driver.caller import Caller
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options
from multirank.oracle.mismatch import Mismatch
from multirank.preflight.job import Plan, TrainingJob
from multirank.results import text

_NEVER_SHOWN = "memory, speed, your data and loss, and what goes wrong only between machines"


@dataclass
class _Trial:
    cannot_check: str = ""
    failure: Failure | None = None
    device: str = ""
    standins: list[str] = field(default_factory=list)


def of(config: dict[str, Any] | str, job: TrainingJob) -> dict[str, Any]:
    """Raises BadInput for a config that gives no model."""
    if missing := [name for name in ("torch", "transformers") if not installed.version(name)]:
        plan = Plan(str(job), job.recipe, [], [], f"needs {' and '.join(missing)}")
    else:
        plan = suite.load(suite.PREFLIGHT).plan(config, job)
    return _answer(plan, _try(plan))


def _try(plan: Plan) -> _Trial:
    if plan.train is None:
        return _Trial(plan.cannot_check)
    trial, options = _Trial(), Options(launch="cold", exact=True, quick_compiles=True)
    with contextlib.closing(Launcher(options)) as launcher, tempfile.TemporaryDirectory() as folder:
        caller = Caller(launcher)
        try:
            plan.train(caller, Path(folder))
        except (RankError, Mismatch) as error:
            trial.failure = Failure.from_exception(error)
        except (LaunchError, pytest.skip.Exception) as error:
            trial.cannot_check = str(error)
    if trial.failure and trial.failure.broken:  # it never got as far as training
        trial = _Trial(trial.failure.errors[0])
    trial.device, trial.standins = min(caller.devices, default=""), sorted(caller.standins)
    return trial


def _answer(plan: Plan, trial: _Trial) -> dict[str, Any]:
    failure, known = trial.failure, entries.load().values()
    met = _met(plan, failure, trial.device) if failure else []
    expected = (entry for entry in known if entry.what_else(plan.recipe, installed.version) == [])
    others = [entry for entry in expected if entry not in met]
    if plan.refusals:
        result, why = "would fail", plan.refusals
    elif failure:
        result, why = "would fail", [f"{plan.small}: {failure.errors[0]}"]
    elif trial.cannot_check:
        result, why = "not checked", [trial.cannot_check]
    elif plan.unmatched:
        result, why = "not checked", [f"no small model has its {' and '.join(plan.unmatched)}"]
    else:
        result, why = "nothing found", [f"{plan.small}, trains as one process does"]
    not_shown = [*plan.not_shown, *["anything of a GPU"] * (trial.device == "cpu"), _NEVER_SHOWN]
    not_shown += ["what would go wrong after this failure"] * bool(failure)
    lines = [plan.job, *(f"{result}: {text.signature(line)}" for line in why)]
    lines += [f"advice: {line}" for line in plan.advice]
    blocks = ["\n".join(map(listing.wrapped, lines))]
    blocks += [f"It met a known bug:\n{listing.as_text(entry)}" for entry in met]
    blocks += [f"Its ingredients are also those of:\n{listing.as_text(entry)}" for entry in others]
    blocks.append(listing.wrapped(f"Not shown: {'; '.join(not_shown)}."))
    if trial.standins:
        blocks.append(listing.wrapped(f"Stand-ins for a GPU or NCCL: {'; '.join(trial.standins)}."))
    return {
        "result": result,
        "job": plan.job,
        "reasons": why,
        "advice": plan.advice,
        "met": list(map(listing.as_data, met)),
        "also": list(map(listing.as_data, others)),
        "not_shown": not_shown,
        "standins": trial.standins,
        "text": "\n\n".join(blocks),
    }


def _met(plan: Plan, failure: Failure, device: str) -> list[Entry]:
    known, judged = entries.load(), verdicts.judge(plan.bugs, failure, installed.version, device)
    shown = dict.fromkeys(bug.id for bug, verdict in judged.bugs if verdict in verdicts.SHOWN)
    found = matching.find([failure], list(known.values()))
    return [known[name] for name in shown] or [match.entry for match in found if match.sure]
