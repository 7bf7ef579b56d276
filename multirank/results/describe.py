"""Describes this installation and machine for the head of a results file."""

from __future__ import annotations

import datetime
import platform

from multirank import __version__, installed
from multirank.launch import hardware, placement
from multirank.launch.settings import Settings
from multirank.results.record import Setting


def this_run(settings: Settings) -> Setting:
    device = placement.usual(settings)[0]
    ours = {"python": platform.python_version(), "multirank": __version__}
    return Setting(
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        versions=installed.versions() | ours,
        device=device,
        backend=placement.usual_backend(settings),
        torch_commit=installed.torch_commit(),
        machine=f"{platform.system()} {platform.machine()}",
        cores=hardware.cores(),
        gpus=[gpu.name for gpu in hardware.detect().gpus],
        nproc=settings.nproc,
    )
