"""Reads what to check from a command line, as people start their jobs."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import io
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from multirank.base.errors import BadCall
from multirank.launch.driver import caller
from multirank.launch.protocol import SET_BY_TORCHRUN, Script

_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_TORCHRUNS = ("torch.distributed.run", "torch.distributed.launch")
_OTHER_LAUNCHERS = ("deepspeed", "srun", "sbatch", "mpirun", "bash", "sh", "uv", "tune")
_WHAT_TO_PASS = (
    "Pass the Python script and its arguments, or the `torchrun ...` or `accelerate launch ...` "
    "command itself"
)


@dataclass(frozen=True)
class Command:
    script: Script
    nproc: int | None = None
    """If the command says."""


def parse(words: Sequence[str]) -> Command:
    words, variables = list(words), {}
    if len(words) == 1 and not Path(words[0]).exists():  # pasted in quotes
        try:
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise BadCall(f"the command cannot be read: {error}") from None
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])) and not Path(words[0]).exists():
        variables[assignment[1]] = assignment[2]
        del words[0]
    command = _launched(words)
    variables |= command.script.variables
    command.script.variables = {
        name: value
        for name, value in variables.items()
        if not SET_BY_TORCHRUN.fullmatch(name) and name != "CUDA_VISIBLE_DEVICES"
    }
    return command


def _launched(words: list[str]) -> Command:
    program = Path(words[0]).name if words else ""
    if re.fullmatch(r"python[\d.]*", program):
        return _launched([word for at, word in enumerate(words) if at and (at, word) != (1, "-u")])
    if program == "torchrun":
        return _torchrun(words[1:], is_legacy=False)
    if words[:2] in (["-m", name] for name in _TORCHRUNS):
        return _torchrun(words[2:], is_legacy=words[1].endswith("launch"))
    if program == "accelerate" and words[1:2] == ["launch"]:
        return _accelerate(words[2:])
    if words[:2] == ["-m", "accelerate.commands.launch"]:
        return _accelerate(words[2:])
    if program in _OTHER_LAUNCHERS and not Path(words[0]).is_file():
        raise BadCall(f"check starts the ranks itself, and cannot run {program}. {_WHAT_TO_PASS}")
    if len(words) < 1 + (words[:1] == ["-m"]):
        raise BadCall(f"there is nothing to check. {_WHAT_TO_PASS}")
    is_module = words[0] == "-m"
    return Command(_script(words[is_module], words[1 + is_module :], is_module))


def _script(name: str, arguments: Sequence[str], is_module: bool) -> Script:
    if is_module:
        top = name.partition(".")[0]
        here = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
        if not top.isidentifier() or not (here or importlib.util.find_spec(top)):
            raise BadCall(f"there is no module named {name!r}, here or installed")
        return Script(name, list(arguments), is_module=True)
    script = caller.script(name, arguments)
    with open(script.path, "rb") as file:
        first = file.readline(200)
    if Path(name).suffix in (".sh", ".bash", ".slurm", ".sbatch") or re.match(rb"#!.*sh\b", first):
        raise BadCall(f"{name} is a shell script. {_WHAT_TO_PASS}, from inside it")
    return script


def _torchrun(words: list[str], is_legacy: bool) -> Command:
    from torch.distributed import launch, run

    with _as_a_bad_call("torchrun"):
        given = (launch if is_legacy else run).parse_args(words)
    if given.no_python:
        raise BadCall(f"--no-python starts no Python script. {_WHAT_TO_PASS}")
    arguments = given.training_script_args
    if is_legacy and not given.use_env:
        arguments = [f"--local-rank={Script.LOCAL_RANK}", *arguments]
    script, each = (
        _script(given.training_script, arguments, given.module),
        str(given.nproc_per_node),
    )
    is_stated = each.isdigit() and any(word.startswith("--nproc") for word in words)
    return Command(script, int(each) if is_stated else None)


def _accelerate(words: list[str]) -> Command:
    """accelerate itself turns its options and its config into the variables that ranks read."""
    if not importlib.util.find_spec("accelerate"):
        raise BadCall("accelerate is not installed")
    from accelerate.commands import launch
    from accelerate.utils import prepare_multi_gpu_env

    with _as_a_bad_call("accelerate launch"):
        given = launch.launch_command_parser().parse_args(words)
        is_stated = given.num_processes or given.config_file
        given = launch._validate_launch_command(given)[0]
        nproc = max(int(given.num_processes) // int(given.num_machines), 1)
        given.num_machines, given.main_process_port = 1, 0
        variables = dict(prepare_multi_gpu_env(given).items() - os.environ.items())
    if given.use_deepspeed:
        variables["ACCELERATE_USE_DEEPSPEED"] = "true"
    if given.cpu:
        variables["ACCELERATE_USE_CPU"] = "true"
    script = _script(given.training_script, given.training_script_args, given.module)
    script.variables = variables
    return Command(script, nproc if is_stated else None)


@contextlib.contextmanager
def _as_a_bad_call(launcher: str) -> Iterator[None]:
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            yield
        except (SystemExit, Exception) as error:
            said = (
                printed.getvalue().strip().splitlines()[-1:]
                if isinstance(error, SystemExit)
                else [error]
            )
            raise BadCall(f"{launcher} does not take that: {said[0] if said else ''}") from None
