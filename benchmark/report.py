"""How long `multirank report` takes on 30 runs of 10,000 tests, and its page to open and filter."""

from __future__ import annotations

import random
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from multirank.results import file
from multirank.results.record import BugResult, Record, Run, Setting

RUNS, TESTS, BUGS = 30, 10_000, 100
_AXES = (("ddp", "fsdp1", "fsdp2", "tp"), ("fp32", "bf16", "float8"), ("eager", "compile"))


def measure(folder: Path, repeats: int) -> None:
    paths = [folder / f"{night}.jsonl" for night in range(RUNS)]
    for night, path in enumerate(paths):
        file.write(path, _night(night))
    size = sum(path.stat().st_size for path in paths)
    print(f"{RUNS} runs of {TESTS:,} tests, in {size / 1e6:.0f} MB\n")
    print("| output | wall | CPU | size |\n| --- | --- | --- | --- |")
    for output in (folder / "matrix.html", folder / "matrix.md"):
        walls, cpus = zip(*(_report(paths, output) for _ in range(repeats)), strict=True)
        times = f"{statistics.median(walls):.1f} s | {statistics.median(cpus):.1f} s"
        print(f"| {output.name} | {times} | {output.stat().st_size / 1e6:.1f} MB |", flush=True)
    _browse(folder / "matrix.html")


def _night(night: int) -> Run:
    chance = random.Random(night)
    versions = {"torch": f"2.17.0.dev202701{night + 1:02}", "torchao": "0.18.0"}
    setting = Setting(f"2027-01-{night + 1:02}T03:00:00+00:00", {**versions}, "cpu", "gloo")
    records = (_record(number, chance) for number in range(TESTS))
    return Run(setting, {record.id: record for record in records}, complete=True)


def _record(number: int, chance: random.Random) -> Record:
    """A fifth meet a known bug and 1 in 500 fails anew. No two have the same gaps."""
    features = [axis[number // 4**place % len(axis)] for place, axis in enumerate(_AXES)]
    name = f"tests/test_grid.py::test_cell[{'-'.join(features)}-adamw-own-even-real-{number}]"
    record = Record(name, "passed", [], features, "cpu", "gloo", "warm", round(chance.random(), 3))
    record.rerun = f"pytest {shlex.quote(name)} --multirank-launch=cold --multirank-device=cpu"
    if number % 5 == 0:
        record.verdict = "known"
        record.bugs = [BugResult(f"you/project#{number // 5 % BUGS + 1}", "torch>=2.5", "known")]
        record.signature = f"RuntimeError: shape [{number}, 64] does not divide among 2 ranks"
    elif chance.random() < 1 / 500:
        record.verdict = "new"
        record.signature = f"RuntimeError: storage at {chance.getrandbits(48):#x} was freed"
        record.failure = '  File "train.py", line 7, in step\n' * 160 + record.signature
    else:
        kinds = ("loss", "gradient", "update")
        record.gaps = {kind: [10 ** chance.uniform(-8, -5), 1e-5] for kind in kinds}
    return record


def _report(paths: list[Path], output: Path) -> tuple[float, float]:
    """Seconds of the whole command, by the clock and of CPU."""

    def cpu() -> float:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    command = [sys.executable, "-m", "multirank", "report", *map(str, paths), "-o", str(output)]
    started, spent = time.perf_counter(), cpu()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, cpu() - spent


def _browse(page: Path) -> None:
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        print("\nThe page was not opened: there is no chromium on PATH.")
        return
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        steps: dict[str, Callable[[], object]] = {
            "open the page": lambda: tab.goto(page.as_uri()),
            "tick a feature": lambda: tab.check("#recipe [value=fsdp2]"),
            "show only what differs": lambda: tab.check("#differs"),
            "search for an error": lambda: tab.fill("#search", "storage was freed"),
            "open a cell": lambda: tab.click("#tests td.new"),
        }
        print("\n| in Chromium | until it is drawn |\n| --- | --- |")
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            tab.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")
            print(f"| {name} | {time.perf_counter() - started:.1f} s |")
