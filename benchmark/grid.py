"""Times the suite here and at an earlier commit, each run from an empty kernel cache."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fixtures.grid import cells

_GRID = "tests/combinations"
_HEAD = "| code | pytest | time | outcome |\n| --- | --- | --- | --- |"


def measure_cells(folder: Path, commit: str, every: int) -> None:
    then = _checkout(folder, commit)
    largest = max((then / _GRID).glob("*.txt"), key=lambda path: path.stat().st_size)
    listed = sorted(cells.read(largest), key=lambda cell: cell.cost)
    tests = [f"{_GRID}/test_grid.py::test_cell[{cell.name}]" for cell in listed[::every]]
    print(_HEAD)
    what = f"{len(tests)} of {len(listed)} cells"
    before = _run(commit, then, tests, what)
    after = _run("this checkout", Path.cwd(), tests, what)
    print(f"\n{before / after:.2f} times as fast")


def measure_desk(folder: Path, commit: str) -> None:
    """The founding tests at that commit are the unit, so that machines can be compared."""
    print(_HEAD)
    unit = _run(commit, _checkout(folder, commit), ["-m", "founding"], "-m founding")
    fsdp2 = _run("this checkout", Path.cwd(), ["-k", "fsdp2"], "-k fsdp2")
    bare = _run("this checkout", Path.cwd(), [], "")
    print(f"\n-k fsdp2 takes {fsdp2 / unit:.1f} times as long, and a bare pytest {bare / unit:.1f}")


def _checkout(folder: Path, commit: str) -> Path:
    archive = subprocess.run(["git", "archive", commit], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(2)
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive.stdout, check=True)
    # So that, like this checkout, it has its bytecode.
    _pytest(folder, ["--collect-only"], {})
    return folder


def _run(name: str, root: Path, arguments: list[str], what: str) -> float:
    with tempfile.TemporaryDirectory() as cache:  # Inductor keeps its headers in TMPDIR
        started = time.perf_counter()
        said = _pytest(root, arguments, {"MULTIRANK_CACHE": cache, "TMPDIR": cache})
        seconds = time.perf_counter() - started
    outcome = said.strip().rpartition("\n")[2].partition(" in ")[0]
    print(f"| {name} | {what} | {seconds:.0f} s | {outcome} |", flush=True)
    return seconds


def _pytest(root: Path, arguments: list[str], variables: dict[str, str]) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--multirank-device=cpu", *arguments]
    environment = os.environ | variables | {"PYTHONPATH": f"{root}/src:{root}"}
    return subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True
    ).stdout
