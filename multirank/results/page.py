"""The matrix as one self-contained page. Its script builds the table from embedded data."""

from __future__ import annotations

import base64
import hashlib
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from multirank.bugs import marker
from multirank.results import matrix, text
from multirank.results.record import Record, Run

_HERE = Path(__file__).parent


def render(runs: Sequence[Run]) -> str:
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    # ASCII without "<" cannot end the element that holds it, whatever a test printed.
    data = json.dumps(_data(runs), separators=(",", ":")).replace("<", "\\u003c")
    return Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data,
    )


def _data(runs: Sequence[Run]) -> dict[str, Any]:
    """Most results are alike from run to run, so each is stored once, and cells hold its number."""
    outcomes: dict[tuple[Any, ...], int] = {}
    tests: dict[str, dict[str, Any]] = {}
    for column, run in enumerate(runs):
        for record in run.records.values():
            test = tests.setdefault(record.id, {"id": record.id, "cells": [-1] * len(runs)})
            test["features"] = record.features or test.get("features", [])
            test["cells"][column] = outcomes.setdefault(_outcome(record), len(outcomes))
    bug_ids = {bug for outcome in outcomes for bug, *_ in outcome[2]}
    return {
        "runs": [
            {
                "torch": run.setting.versions.get("torch"),
                "torchao": run.setting.versions.get("torchao"),
                "device": run.setting.device,
                "complete": run.complete,
                "about": matrix.describe(run),
            }
            for run in runs
        ],
        "links": {bug: marker.link(bug) for bug in sorted(bug_ids)},
        "outcomes": [
            {"verdict": v, "device": d, "bugs": bugs, "text": text.plain(said), "rerun": rerun}
            for v, d, bugs, said, rerun in outcomes
        ],
        "tests": [tests[name] | {"quoted": shlex.quote(name)} for name in sorted(tests)],
    }


def _outcome(record: Record) -> tuple[Any, ...]:
    bugs = tuple(
        (bug_id, matrix.bug_verdict(record, bug_id), _ranges(record, bug_id))
        for bug_id in sorted({bug.id for bug in record.bugs})
    )
    said = record.failure or record.signature or record.skip_reason
    default = f"multirank run {{}} --multirank-launch=cold --multirank-device={record.device}"
    rerun = record.rerun.replace(shlex.quote(record.id), "{}") or (default if record.device else "")
    return record.verdict, record.device, bugs, said, rerun


def _ranges(record: Record, bug_id: str) -> str:
    return " or ".join(bug.when for bug in record.bugs if bug.id == bug_id)
