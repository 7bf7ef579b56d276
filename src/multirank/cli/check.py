"""Check that a training script trains the model that one process would.

It starts the unchanged script on real ranks, compares its first optimizer steps with the same
model unsharded and eager, and stops it. Options go before SCRIPT; all after it are the script's.
Exit status: 0 if it matches, 1 for a mismatch or if the script failed, 2 for bad usage,
3 if it could not be checked.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from typing import Any

import pytest

from multirank.base import output
from multirank.base.errors import BadCall, BadInput, LaunchError, RankError
from multirank.catalogue import matching
from multirank.check import answer
from multirank.launch.driver import caller
from multirank.launch.driver.call import Request
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import MAX_NPROC, Options
from multirank.launch.protocol import Task
from multirank.oracle.mismatch import Mismatch, NotChecked

_STATUS = {"match": 0, "mismatch": 1, "failed": 1, "not checked": 3}
_KEPT_OF_OUTPUT = 1500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--nproc", type=int, default=2, metavar="N", help="ranks (default: %(default)s)")
    option("--steps", type=int, default=3, metavar="K", help="to compare (default: %(default)s)")
    option("--timeout", type=float, default=Options.timeout, metavar="SECONDS")
    option("--device", choices=("auto", "cpu", "cuda"), default="auto")
    option("--json", action="store_true", help="print the answer as data")
    option("script", metavar="SCRIPT")
    option("arguments", nargs=argparse.REMAINDER, default=[], metavar="ARG").required = False


def main(arguments: argparse.Namespace) -> int:
    request = _request(arguments)
    printed: list[tuple[int, str, str]] = []
    print(f"multirank: starting {request.nproc} ranks of {arguments.script}", file=sys.stderr)
    with contextlib.closing(Launcher(Options(arguments.device, launch="cold"))) as launcher:
        try:
            launched = launcher.launch(request)
            printed = launched.outcome.printed
            checked = answer.conclude(launched, arguments.steps)
            result, text, data = "match", str(checked), dataclasses.asdict(checked)
        except Mismatch as error:
            result, text, data = "mismatch", f"mismatch: {error}", error.as_data()
        except RankError as error:
            result, text, data = "failed", f"the script failed: {error}", {"rank": error.rank}
            text += _last_words([row for row in printed if row[:2] == (error.rank, "stderr")])
            if hint := matching.for_failure(error.multirank_failure):
                text += f"\n\nThis looks like a known bug:\n{hint}"
        except (NotChecked, LaunchError, pytest.skip.Exception) as error:
            result, text, data = "not checked", f"not checked: {error}", {"reason": str(error)}
            text += _last_words([row for row in printed if row[:2] == (0, "stdout")])
    found = _finite({"result": result, "text": text} | data)
    print(json.dumps(found, indent=2) if arguments.json else text)
    return _STATUS[result]


def _request(arguments: argparse.Namespace) -> Request:
    if not 1 <= arguments.nproc <= MAX_NPROC:
        raise BadInput(f"--nproc must be from 1 to {MAX_NPROC}, not {arguments.nproc}")
    if arguments.steps < 1:
        raise BadInput(f"--steps must be 1 or more, not {arguments.steps}")
    if not 0 < arguments.timeout < math.inf:
        raise BadInput(f"--timeout must be a positive number of seconds, not {arguments.timeout}")
    try:
        script = caller.script(arguments.script, arguments.arguments)
    except BadCall as error:
        raise BadInput(str(error)) from None
    return Request(arguments.nproc, arguments.timeout, Task(script, answer.watch(arguments.steps)))


def _last_words(printed: list[tuple[int, str, str]]) -> str:
    return "".join(
        f"\n\nThe {stream} of rank {rank}:\n{output.shorten(text.rstrip(), _KEPT_OF_OUTPUT)}"
        for rank, stream, text in printed
    )


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
