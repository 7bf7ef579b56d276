"""Check that a training script trains the model that one process would.

It starts the unchanged script on real ranks, compares its first optimizer steps with one process,
watches later ones, and stops it. No file of yours is changed. Options go first. Then comes SCRIPT
and its arguments, `-m MODULE`, or a whole `torchrun ...` or `accelerate launch ...` command.
Exit status: 0 if it matches, 1 for a mismatch or if the script failed, 2 for bad usage,
3 if it could not be checked.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import shlex
import sys
from typing import Any

import pytest

from multirank.base import output
from multirank.base.errors import BadCall, BadInput, LaunchError, RankError
from multirank.catalogue import matching
from multirank.check import command
from multirank.check.answer import Check
from multirank.check.checked import files_note
from multirank.check.choices import Choices
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options
from multirank.launch.protocol import Task
from multirank.oracle.mismatch import Mismatch, NotChecked

_STATUS = {"match": 0, "mismatch": 1, "failed": 1, "not checked": 3}
_KEPT_OF_OUTPUT = 1500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or it would object to the script's own options
    option = parser.add_argument
    option("--nproc", type=int, metavar="N", help="ranks (default: the command's, or 2)")
    option("--steps", type=int, default=3, metavar="K", help="to compare (default: %(default)s)")
    option("--watch", type=float, default=Choices.watch, metavar="SECONDS", help="for later steps")
    option("--timeout", type=float, default=Choices.timeout, metavar="SECONDS")
    option("--allow", action="append", default=[], metavar="NAME[:MODULE]", help="a finding")
    option("--expect", action="append", default=[], metavar="WRAPPER", help="such as FSDP2")
    option("--resume", action="store_true", help="compare a run resumed from its first checkpoint")
    option("--resume-args", default="", metavar='"ARGS"', help="what makes the script load it")
    option("--resume-nproc", type=int, metavar="N", help="ranks of the resumed run")
    option("--device", choices=("auto", "cpu", "cuda"), default="auto")
    option("--plain-cpu", action="store_true", help="show the script no GPU where there is none")
    option("--write-in-place", action="store_true", help="let the script change your files")
    option("--json", action="store_true", help="print the answer as data")
    option("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARG...], as for python")
    option("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]")


def main(arguments: argparse.Namespace) -> int:
    options = Options(arguments.device)
    task, choices = _read(arguments)
    _report(f"starting {choices.nproc} ranks of {task.script and task.script.path}")
    with contextlib.closing(Launcher(options)) as launcher:
        check = Check(launcher.launch, options, task, b"", choices, _report)
        try:
            checked = check.run()
            result, text, data = "match", str(checked), dataclasses.asdict(checked)
        except Mismatch as error:
            result, text = "mismatch", f"mismatch: {error}"
            data = error.as_data() | {"names": error.names}
        except RankError as error:
            result, text, data = "failed", f"the script failed: {error}", {"rank": error.rank}
            text += _last_words([row for row in check.printed if row[:2] == (error.rank, "stderr")])
            if hint := matching.for_failure(error.multirank_failure):
                text += f"\n\nThis looks like a known bug:\n{hint}"
        except (NotChecked, LaunchError, pytest.skip.Exception) as error:
            result, text, data = "not checked", f"not checked: {error}", {"reason": str(error)}
            text += _last_words([row for row in check.printed if row[:2] == (0, "stdout")])
    if check.files and check.files not in text:
        text += f"\n\n{files_note(check.files)}"
    found = _finite({"result": result, "text": text} | data | {"files": check.files})
    print(json.dumps(found, indent=2) if arguments.json else text)
    return _STATUS[result]


def _read(arguments: argparse.Namespace) -> tuple[Task, Choices]:
    words = (
        arguments.words if arguments.module is None else ["-m", *arguments.module, *arguments.words]
    )
    try:
        found = command.parse(words[words[:1] == ["--"] :])
        chosen = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(Choices)}
        chosen["nproc"] = next(n for n in (arguments.nproc, found.nproc, 2) if n is not None)
        chosen["resume_args"] = shlex.split(arguments.resume_args)
        chosen["resume"] |= bool(arguments.resume_args or arguments.resume_nproc)
        (choices := Choices(**chosen)).validate(nodes=1, dashes="--")
    except (BadCall, ValueError) as error:
        raise BadInput(str(error)) from None
    return Task(found.script), choices


def _report(text: str) -> None:
    print(f"multirank: {text}", file=sys.stderr, flush=True)


def _last_words(printed: list[tuple[int, str, str]]) -> str:
    return "".join(
        f"\n\nThe {stream} of rank {rank}:\n{output.shorten(text.rstrip(), _KEPT_OF_OUTPUT)}"
        for rank, stream, text in printed
    )


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
