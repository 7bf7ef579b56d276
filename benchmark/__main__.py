"""Times the same test bodies under each launcher, on CPU with gloo, and prints a Markdown table."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

from benchmark import grid, plan, report
from multirank.base import installed, machine

BODIES = ("all_reduce", "fsdp2_step", "compiled_step")
BASELINE = "MultiProcessTestCase"
# The test, pytest's options, and whether it keeps processes up between tests.
LAUNCHERS = {
    "warm": ("ours.py::test_fixture", ["--multirank-launch=warm"], True),
    "cold": ("ours.py::test_fixture", ["--multirank-launch=cold"], False),
    "bare torchrun": ("ours.py::test_bare", [], False),
    BASELINE: ("peers.py::TestPerTest", [], False),
    "MultiProcContinuousTest": ("peers.py::TestContinuous", [], True),
    "floor": ("ours.py::test_floor", [], False),
}
_KEPT_UP_REPEATS = {"all_reduce": 20, "fsdp2_step": 6, "compiled_step": 3}


@dataclass
class Measured:
    seconds: dict[str, float]
    first: float
    peak_mb: float


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    parser.add_argument(
        "--repeats", type=int, default=3, help="for those that start anew each test"
    )
    parser.add_argument("--soak", action="store_true", help="make 1,000 warm calls instead")
    parser.add_argument("--watched", action="store_true", help="time steps under `check` instead")
    parser.add_argument(
        "--report", action="store_true", help="time the matrix of 30 runs of 10,000 tests instead"
    )
    parser.add_argument("--grid", metavar="COMMIT", help="time that commit's grid, then and now")
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="with --grid, take each Nth cell by cost"
    )
    parser.add_argument(
        "--desk",
        metavar="COMMIT",
        help="time `pytest -k fsdp2` and a bare `pytest`, beside that commit's founding tests",
    )
    arguments = parser.parse_args()
    if arguments.every < 1:
        parser.error("--every must be 1 or more")
    print(f"torch {installed.version('torch')}, {machine.cores()} cores\n")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.grid:
            return grid.measure_cells(Path(folder), arguments.grid, arguments.every)
        if arguments.desk:
            return grid.measure_desk(Path(folder), arguments.desk)
        if arguments.report:
            return report.measure(Path(folder), arguments.repeats)
        if arguments.soak or arguments.watched:
            test = "soak.py" if arguments.soak else "watched.py"
            sys.exit(_pytest(test, ["-s"], Path(folder), {}).wait())
        print(f"| ranks | launcher | {' | '.join(BODIES)} | first test | peak memory |")
        print("| --- " * (4 + len(BODIES)) + "|")
        for ranks in arguments.ranks:
            found = {
                name: _measure(name, ranks, arguments.repeats, Path(folder))
                for name in arguments.launchers
            }
            for name, measured in found.items():
                print(_row(ranks, name, measured, found.get(BASELINE)), flush=True)


def _row(ranks: int, name: str, measured: Measured, baseline: Measured | None) -> str:
    columns = [str(ranks), name]
    for body, seconds in measured.seconds.items():
        columns.append(f"{seconds:.3f} s" if seconds < 1 else f"{seconds:.1f} s")
        if baseline and name in ("warm", "cold"):
            columns[-1] += f" ({baseline.seconds[body] / seconds:.3g}x)"
    extras = [f"{measured.first:.1f} s", f"{measured.peak_mb:.0f} MB"]
    return f"| {' | '.join(columns + (['', ''] if name == 'floor' else extras))} |"


def _pytest(test: str, options: list[str], folder: Path, variables: dict[str, str]) -> psutil.Popen:
    # Without the suite's settings, so that warm parents hold torch alone, as the peers' ranks do.
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=.", *options]
    command += ["-p", "no:cacheprovider", "--multirank-device=cpu", f"benchmark/{test}"]
    same_for_all = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | same_for_all | variables | {"TMPDIR": str(folder)}
    output = None if "-s" in options else (folder / "log").open("w")
    return psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)


def _measure(name: str, ranks: int, repeats: int, folder: Path) -> Measured:
    print(f"measuring {name} on {ranks} ranks", file=sys.stderr)
    test, options, kept_up = LAUNCHERS[name]
    counts = _KEPT_UP_REPEATS if kept_up else dict.fromkeys(BODIES, repeats)
    junit = folder / "junit.xml"
    variables = {plan.VARIABLE: json.dumps({"ranks": ranks, "repeats": counts})}
    process = _pytest(test, [*options, f"--junitxml={junit}"], folder, variables)
    peak = 0
    while process.poll() is None:
        peak = max(peak, _memory(process))
        time.sleep(1)
    if process.returncode != 0:
        sys.exit(f"{name} failed:\n{(folder / 'log').read_text()}")
    cases = list(ElementTree.parse(junit).iter("testcase"))
    seconds = {
        body: statistics.median(t for c in cases if body in c.attrib["name"] for t in _times(c))
        for body in BODIES
    }
    return Measured(seconds, _times(cases[0])[0], peak / 1e6)


def _times(case: ElementTree.Element) -> list[float]:
    own = case.findall(".//property[@name='seconds']")
    return [float(found.attrib["value"]) for found in own] or [float(case.attrib["time"])]


def _memory(process: psutil.Process) -> int:
    """Proportional set size, so that a page which forks share is counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


if __name__ == "__main__":
    main()
