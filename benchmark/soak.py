"""A thousand warm calls: does anything grow?"""

from __future__ import annotations

import os
import statistics
import tempfile
import time

import psutil

from benchmark import bodies
from multirank.plugin.fixture import Torchrun


def test_soak(torchrun: Torchrun) -> None:
    torchrun(bodies.all_reduce)
    print("\n| calls | median call, ms | memory, MB | open files | processes | temporary files |")
    print("| --- | --- | --- | --- | --- | --- |")
    for batch in range(5):
        seconds = []
        for _ in range(200):
            started = time.perf_counter()
            torchrun(bodies.all_reduce)
            seconds.append(time.perf_counter() - started)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        files = sum(len(dirs + names) for _, dirs, names in os.walk(tempfile.gettempdir()))
        print(
            f"| {batch * 200 + 1} to {batch * 200 + 200} | {statistics.median(seconds) * 1e3:.0f} "
            f"| {sum(process.memory_info().rss for process in family) / 1e6:.0f} "
            f"| {sum(process.num_fds() for process in family)} | {len(family)} | {files} |"
        )
