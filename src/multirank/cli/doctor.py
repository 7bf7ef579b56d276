"""Say what this machine can run, and why.

It starts real ranks to find out.
Exit status: 0 if ranks run a collective, 1 if they cannot (or, with --nightly, if a package is
not a fresh nightly).
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import os
import platform
import re
import shutil
import subprocess
import sys
import time

from multirank import __version__
from multirank.base import installed, machine
from multirank.base.errors import LaunchError
from multirank.bugs import ranges
from multirank.launch.driver.launcher import Launcher, probe
from multirank.launch.gpus import hardware, placement, probes
from multirank.launch.options import Options

_NIGHTLY_DAYS = 7
_BUILT_FROM_SOURCE = re.compile(r"git[0-9a-f]*|g[0-9a-f]+(\.d\d{8})?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--share-gpus", action="store_true", help="where ranks share a GPU, try NCCL first"
    )
    parser.add_argument(
        "--nightly",
        nargs="*",
        metavar="PACKAGE",
        help="only check that these are fresh nightlies (default: torch torchao transformers)",
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.nightly is not None:
        return _check_nightlies(arguments.nightly or ["torch", "torchao", "transformers"])
    chosen = Options(share_gpus=arguments.share_gpus)
    _say("multirank", __version__)
    _say("python", f"{platform.python_version()} at {sys.executable}")
    for package, version in installed.versions().items():
        _say(package, version or "not installed")
    found = hardware.detect()
    _say("cores", f"{machine.cores()}; -n auto would take {placement.workers_that_fit(chosen)}")
    _say("GPUs", ", ".join(gpu.name for gpu in found.gpus) or f"none: {found.why_none}")
    _say("compiler", _compiler())
    _say("2 ranks", placement.describe(chosen))
    devices = [_try(dataclasses.replace(chosen, launch=mode)) for mode in ("cold", "auto")]
    if "cpu" in devices and (found.gpus or found.unused):
        why = found.why_none or "ranks could not share it; the cause is above"
        _say("WARNING", f"this machine has a GPU, and tests would run on the CPU: {why}")
    return 0 if all(devices) else 1


def _check_nightlies(packages: list[str]) -> int:
    """An installer that finds no nightly takes a release without a word."""
    doubts = {}
    for package in packages:
        text = installed.version(package)
        doubts[package] = _why_no_nightly(package, text) if text else "not installed"
        _say(package, f"{text or ''} {doubts[package]}".strip())
    return int(any(doubts.values()))


def _why_no_nightly(package: str, text: str) -> str:
    try:
        version = ranges.version_of(package, text)
    except ranges.BadVersion:
        return "is not a PEP 440 version, so it cannot be told from a release"
    if not ranges.is_prerelease(version):
        return "is a release, not a nightly"
    if len(str(version.dev)) == 8:
        oldest = datetime.date.today() - datetime.timedelta(days=_NIGHTLY_DAYS)
        is_fresh = str(version.dev) >= oldest.strftime("%Y%m%d")
        return "" if is_fresh else f"is more than {_NIGHTLY_DAYS} days old"
    if version.pre and version.pre[0] == "rc":
        return "is a release candidate, not a nightly"
    if version.local and not _BUILT_FROM_SOURCE.fullmatch(version.local):
        return "is a vendor's snapshot of unknown age, not a nightly"
    return ""


def _say(topic: str, text: str) -> None:
    print(f"{topic:13} {text}", flush=True)


def _compiler() -> str:
    wanted = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if (path := shutil.which(wanted)) is None:
        return f"no {wanted}: on CPU, Inductor and torchao's optimizers will fail"
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return said.partition("\n")[0]


def _try(chosen: Options) -> str | None:
    """The device that ranks work on, if they do."""
    topic = "cold" if chosen.launch == "cold" else "warm"
    with contextlib.closing(Launcher(chosen)) as launcher:
        try:
            started = time.monotonic()
            launched = launcher.launch(probe(probes.abilities, 2))
            seconds = time.monotonic() - started
            error = launched.outcome.error
        except LaunchError as failure:
            error = failure
        if error is not None:
            _say(topic, f"fails: {error}")
        elif launched.mode == topic:
            where = launched.where
            place = f"{where.device} with {where.backend}" + ", sharing a GPU" * where.shared
            _say(topic, f"works on {place} ({seconds:.0f} s to start)")
        if error is None and topic == "cold":
            for name, ability in launched.outcome.values[0].items():
                _say(name, ability)
        for note in launcher.notes:
            _say(topic, note)
    return launched.where.device if error is None else None
