"""Times the default grid of an earlier commit, there and here, each from an empty kernel cache."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

from fixtures.grid import cells

_GRID = "tests/combinations"


def measure(folder: Path, commit: str, every: int) -> None:
    then = folder / "then"
    then.mkdir()
    archive = subprocess.run(["git", "archive", commit], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(2)
    subprocess.run(["tar", "-x", "-C", str(then)], input=archive.stdout, check=True)
    listed = sorted(cells.read(then / _GRID / "default.txt"), key=lambda cell: cell.cost)
    tests = [f"{_GRID}/test_grid.py::test_cell[{cell.name}]" for cell in listed[::every]]
    print(f"{len(tests)} of {len(listed)} cells\n\n| code | time | outcome |\n| --- | --- | --- |")
    before = _run(commit, then, tests, folder / "kernels-then")
    after = _run("this checkout", Path.cwd(), tests, folder / "kernels-now")
    print(f"\n{before / after:.2f} times as fast")


def _run(name: str, root: Path, tests: list[str], cache: Path) -> float:
    command = [sys.executable, "-m", "pytest", "-q", "--multirank-device=cpu", *tests]
    variables = {"PYTHONPATH": str(root), "MULTIRANK_CACHE": str(cache)}
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=root, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    seconds = time.perf_counter() - started
    outcome = done.stdout.strip().rpartition("\n")[2].partition(" in ")[0]
    print(f"| {name} | {seconds:.0f} s | {outcome} |", flush=True)
    return seconds
