"""Describes this installation and machine for the head of a results file."""

from __future__ import annotations

import datetime
import platform

from multirank import __version__, installed, machine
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
