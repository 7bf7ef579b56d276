"""Say whether a job will work, before it takes a cluster.

    multirank preflight config.json fsdp2-float8-gather-adamw8bit --world-size 512

It works out what the model's real sizes mean on that many ranks, then trains a small model of the
same architecture with the same traits, and compares it with one process.
Exit status: 0 if nothing was found (there may be advice), 1 if the job would fail or train
wrongly, 2 for bad input, 3 if it could not be checked.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from multirank import installed, suite_run
from multirank.bugs import recipes
from multirank.bugs.logs import failures_in
from multirank.bugs.verdicts import SHOWN
from multirank.corpus import catalogue, listing, matching
from multirank.corpus.entries import Entry
from multirank.errors import BadInput
from multirank.preflight import PLAN, QUESTION, Plan, Question
from multirank.results import file, text
from multirank.results.record import Record

_STATUS = {"nothing found": 0, "would fail": 1, "not checked": 3}
_NEVER_SHOWN = "memory, speed, your data and loss, and what goes wrong only between machines"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("config", metavar="CONFIG", help="a config.json, its folder, or a model's name")
    option("recipe", metavar="RECIPE", help="values of the grid, joined by dashes")
    option("--world-size", type=int, required=True, metavar="N", help="the job's ranks")
    option("--tp", type=int, metavar="N", help="ranks that split each layer")
    option("--replicas", type=int, metavar="N", help="copies of the sharded model")
    option("--json", action="store_true", help="print the answer as data")


def main(arguments: argparse.Namespace) -> int:
    counts = {"world-size": (arguments.world_size, 2), "tp": (arguments.tp, 1)}
    for name, (count, least) in (counts | {"replicas": (arguments.replicas, 1)}).items():
        if count is not None and count < least:
            raise BadInput(f"--{name} must be {least} or more, not {count}")
    config = _config(arguments.config)
    question = Question(
        config, arguments.recipe, arguments.world_size, arguments.tp, arguments.replicas
    )
    answer = _answer(*_ask(question))
    print(json.dumps(answer, indent=2) if arguments.json else answer["text"])
    return _STATUS[answer["result"]]


def _config(given: str) -> dict[str, Any] | str:
    path = Path(given) / "config.json" if Path(given).is_dir() else Path(given)
    if not (Path(given).exists() or given.endswith(".json") or given.startswith((".", "/"))):
        return given
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} is no config of transformers: it has no model_type")
    return config


def _ask(question: Question) -> tuple[Plan, Record]:
    print("multirank: working out the sizes, then training a small model", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="multirank-preflight-") as name:
        folder = Path(name)
        (folder / QUESTION).write_text(json.dumps(vars(question)))
        words = ["tests/combinations/preflight.py", f"--multirank-preflight={folder}", "-qq"]
        words += [f"--multirank-results={folder / 'results'}", "--multirank-launch=cold"]
        command = suite_run.command(sys.executable, words)
        done = subprocess.run(command, capture_output=True, errors="replace")
        records = file.read(folder / "results").records if (folder / "results").exists() else {}
        record = next(iter(records.values()), Record("", "error", signature=done.stderr[-300:]))
        if not (folder / PLAN).exists():
            return Plan(), record
        plan = msgspec.json.decode((folder / PLAN).read_bytes(), type=Plan)
    if plan.bad_input:
        raise BadInput(plan.bad_input)
    return plan, record


def _answer(plan: Plan, record: Record) -> dict[str, Any]:
    has_run = bool(record.backend) and record.verdict not in ("skipped", "error")
    failure = record.signature if has_run else ""
    met = _met(record) if failure else []
    others = [entry for entry in _expected(plan) if entry not in met]
    if plan.refusals or failure:
        result, why = "would fail", plan.refusals or [f"{plan.small}: {failure}"]
    elif not has_run:
        result, why = "not checked", [record.skip_reason or record.signature]
    elif plan.unmatched:
        result, why = "not checked", [f"no small model has its {' and '.join(plan.unmatched)}"]
    else:
        result, why = "nothing found", [f"{plan.small}, trains as one process does"]
    not_shown = [*plan.not_shown, *["anything of a GPU"] * (record.device == "cpu"), _NEVER_SHOWN]
    not_shown += ["what would go wrong after this failure"] * bool(failure)
    lines = [plan.job] * bool(plan.job) + [f"{result}: {text.signature(line)}" for line in why]
    lines += [f"advice: {line}" for line in plan.advice]
    blocks = ["\n".join(map(listing.wrapped, lines))]
    blocks += [f"It met a known bug:\n{listing.as_text(entry)}" for entry in met]
    blocks += [f"Its ingredients are also those of:\n{listing.as_text(entry)}" for entry in others]
    blocks.append(listing.wrapped(f"Not shown: {'; '.join(not_shown)}."))
    return {
        "result": result,
        "job": plan.job,
        "reasons": why,
        "advice": plan.advice,
        "met": list(map(listing.as_data, met)),
        "also": list(map(listing.as_data, others)),
        "not_shown": not_shown,
        "text": "\n\n".join(blocks),
    }


def _met(record: Record) -> list[Entry]:
    known = catalogue.load()
    shown = [known[bug.id] for bug in record.bugs if bug.verdict in SHOWN]
    found = matching.find(failures_in(record.failure), list(known.values()))
    return shown or [match.entry for match in found if match.sure]


def _expected(plan: Plan) -> list[Entry]:
    """Those that need nothing more than the job has, on the installed versions."""
    words = [word for word in plan.words if word in recipes.WORDS]
    known = catalogue.load().values() if words else ()
    return [entry for entry in known if catalogue.what_else(entry, words, installed.version) == []]
