"""Describes this installation, machine and selection, for the head of a results file."""

from __future__ import annotations

import datetime
import os
import platform
import shlex

import pytest

from multirank import __version__
from multirank.base import installed, machine
from multirank.launch.gpus import hardware, placement
from multirank.launch.options import Options
from multirank.results.record import Setting


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def this_run(chosen: Options) -> Setting:
    where = placement.usual(chosen)
    others = {package: installed.version(package) for package in installed.ALSO_RECORDED}
    ours = {"python": platform.python_version(), "multirank": __version__}
    return Setting(
        started=now(),
        versions=installed.versions() | others | ours,
        device=where.device,
        backend=where.backend,
        torch_commit=installed.torch_commit(),
        machine=f"{platform.system()} {platform.machine()}",
        cores=machine.cores(),
        gpus=[gpu.name for gpu in hardware.detect().gpus],
        nproc=chosen.nproc,
    )


_OPTIONS = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "lf": "--last-failed",
    "splits": "--splits",
    "group": "--group",
    "multirank_grid": "--multirank-grid",
    "multirank_explore": "--multirank-explore",
}
_TAKES_PATHS = ("ignore", "ignore_glob")


def selection(config: pytest.Config) -> str:
    """Which tests a run asked for, as text that is the same from any folder and on any machine."""
    words = sorted(_from_root(config, argument) for argument in config.args)
    for name, flag in _OPTIONS.items():
        given = config.getoption(name, None)
        for value in given if isinstance(given, list) else [given] * bool(given):
            text = _from_root(config, value) if name in _TAKES_PATHS else str(value)
            words += [flag] if value is True else [flag, text]
    return shlex.join(words)


def _from_root(config: pytest.Config, argument: str) -> str:
    path, separator, test = argument.partition("::")
    return os.path.relpath(config.invocation_params.dir / path, config.rootpath) + separator + test
