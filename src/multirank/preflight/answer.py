"""Says what came of a job's plan and its trial."""

from __future__ import annotations

from typing import Any

from multirank import suite
from multirank.base import installed
from multirank.base.failure import Failure
from multirank.bugs import entries, verdicts
from multirank.bugs.entries import Entry
from multirank.catalogue import listing, matching
from multirank.preflight import fit, trial
from multirank.preflight.job import TrainingJob
from multirank.preflight.plan import Plan
from multirank.results import text

_NEVER_SHOWN = "speed, your data and loss, and what goes wrong only between machines"


def of(
    config: dict[str, Any] | str, job: TrainingJob, load: fit.Load | None = None
) -> dict[str, Any]:
    """Raises BadInput for a config that gives no model."""
    if missing := [name for name in ("torch", "transformers") if not installed.version(name)]:
        plan = Plan(str(job), job.recipe, cannot_check=[f"needs {' and '.join(missing)}"])
    else:
        plan = suite.load(suite.PREFLIGHT).plan(config, job, load)
    return worded(plan, trial.of(plan), load)


def worded(plan: Plan, tried: trial.Trial, load: fit.Load | None) -> dict[str, Any]:
    failure, memory = tried.failure, list(map(str, tried.peaks))
    unchecked = plan.cannot_check + tried.cannot_check
    met = _met(plan, failure, tried.device) if failure and not failure.broken else []
    if failure and not met and (why := trial.not_the_jobs_fault(failure)):
        failure, unchecked = None, [*unchecked, why]
    faults = plan.refusals + ([f"{plan.small}: {failure.errors[0]}"] if failure else [])
    if tried.peaks and load and load.gpu_memory:
        fits, words = fit.judge(tried.peaks, load.gpu_memory, plan.may_need_less)
        {True: memory, False: faults, None: unchecked}[fits].append(words)
    sound = [] if faults or unchecked else [f"{plan.small}, trains as one process does"]
    found = {"would fail": faults, "not checked": unchecked, "nothing found": sound}
    result = next(name for name, reasons in found.items() if reasons)
    changed, assumed = plan.changed * bool(tried.device), plan.assumed * bool(memory)
    labelled = found | {"memory": memory, "advice": plan.advice, "changed": changed}
    lines = [f"{label}: {text.signature(x)}" for label, each in labelled.items() for x in each]

    known = [entry for entry in entries.load().values() if entry not in met]
    others = [one for one in known if one.what_else(plan.recipe, installed.version) == []]
    not_shown = [*plan.not_shown, *["anything of a GPU"] * (tried.device == "cpu")]
    not_shown += ["memory: give --batch and --length"] * (load is None)
    not_shown += ["memory"] * bool(load and not memory) + [_NEVER_SHOWN]
    not_shown += ["what would go wrong after this failure"] * bool(failure)
    notes = {"The memory estimate assumes": assumed, "Not shown": not_shown}
    notes["Stand-ins for a GPU or NCCL"] = tried.standins

    blocks = ["\n".join(map(listing.wrapped, [plan.job, *lines]))]
    blocks += [f"It met a known bug:\n{listing.as_text(entry)}" for entry in met]
    blocks += [f"Its ingredients are also those of:\n{listing.as_text(entry)}" for entry in others]
    blocks += [listing.wrapped(f"{head}: {'; '.join(x)}.") for head, x in notes.items() if x]
    return {
        "result": result,
        "job": plan.job,
        "reasons": found[result],
        "not_checked": unchecked,
        "advice": plan.advice,
        "changed": changed,
        "memory": [peak.as_data() for peak in tried.peaks],
        "assumed": assumed,
        "met": list(map(listing.as_data, met)),
        "also": list(map(listing.as_data, others)),
        "not_shown": not_shown,
        "standins": tried.standins,
        "text": "\n\n".join(blocks) if plan.has_model else "\n".join(lines),
    }


def _met(plan: Plan, failure: Failure, device: str) -> list[Entry]:
    """A message that other faults have too counts if this job and these versions can have it."""
    known, judged = entries.load(), verdicts.judge(plan.bugs, failure, installed.version, device)
    shown = dict.fromkeys(bug.id for bug, verdict in judged.bugs if verdict in verdicts.SHOWN)
    return [known[name] for name in shown] or [
        match.entry
        for match in matching.find([failure], list(known.values()))
        if match.sure or match.entry.what_else(plan.recipe, installed.version) is not None
    ]
