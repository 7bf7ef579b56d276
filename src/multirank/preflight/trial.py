"""Runs what a plan asks for, and tells the job's failures from this machine's."""

from __future__ import annotations

import contextlib
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from multirank.base.errors import LaunchError, RankError
from multirank.base.failure import Failure
from multirank.launch.driver.caller import Caller
from multirank.launch.driver.launcher import Launcher
from multirank.launch.options import Options
from multirank.oracle.mismatch import Mismatch
from multirank.preflight.fit import Peak
from multirank.preflight.plan import Plan

# By a failure's messages and files.
_OF_THIS_MACHINE = {
    r"InvalidCxxCompiler|CppCompileError|_inductor.(cpp_builder|cpu_vec_isa)\.py": "Inductor and "
    "torchao's optimizers need a C++ compiler here, and none worked: install g++, or set CXX",
    r"No space left on device|Disk quota exceeded": "this machine's disk is full",
    r"OutOfMemoryError|MemoryError|[Cc]an(no|')t allocate memory|SIGKILL": "this machine seems to "
    "have run out of memory",
    r"not implemented for '|from the 'CPU' backend|Gloo does not support|with Gloo": "the ranks "
    "here lack a kernel or a collective that a cluster may have",
}


@dataclass
class Trial:
    cannot_check: list[str] = field(default_factory=list)
    failure: Failure | None = None
    device: str = ""
    standins: list[str] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)


def of(plan: Plan) -> Trial:
    trial = Trial()
    if plan.train:
        options = Options(launch="cold", exact=True, quick_compiles=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(options)) as made:
            caller = Caller(made)
            try:
                plan.train(caller, Path(folder))
            except (RankError, Mismatch) as error:
                trial.failure = Failure.from_exception(error)
            except (LaunchError, pytest.skip.Exception) as error:
                trial.cannot_check.append(str(error))
        trial.device, trial.standins = min(caller.devices, default=""), sorted(caller.standins)
    if plan.estimate:
        with contextlib.closing(Launcher(Options(device="cpu", launch="cold"))) as made:
            try:
                trial.peaks = plan.estimate(Caller(made))
            except (RankError, LaunchError, pytest.skip.Exception) as error:
                cause = Failure.from_exception(error).errors[0]
                trial.cannot_check.append(f"memory, as no step ran on fake tensors: {cause}")
    return trial


def not_the_jobs_fault(failure: Failure) -> str:
    signs = "\n".join([*failure.errors, *failure.places])
    for pattern, why in _OF_THIS_MACHINE.items():
        if re.search(pattern, signs):
            return f"{why} ({failure.errors[0].splitlines()[0]})"
    return failure.errors[0] if failure.broken else ""  # it never got as far as training
