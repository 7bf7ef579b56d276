"""The process between pytest and torchrun, which leaves nothing behind however either ends.

Ending torchrun's process group would not do: from torch 2.2 each worker has its own session.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from multirank.launch import channel
from multirank.launch.channel import TICK
from multirank.launch.protocol import Ended, JobFolder, JobSpec
from multirank.launch.worker import processes


def beside_pytest(path: Path) -> None:
    """Runs the job's command for as long as pytest lives and holds our standard input open."""
    folder = JobFolder(path)
    spec = channel.load(folder.spec, JobSpec)

    def is_wanted() -> bool:
        closed = select.select([sys.stdin], [], [], TICK)[0]
        return not closed and os.getppid() == spec.driver_pid

    try:
        status = _supervise(spec.command, is_wanted)
        if status is not None:
            channel.tell(folder, "guard", Ended(status))
            while is_wanted():  # pytest has yet to read the log
                pass
    finally:
        shutil.rmtree(path, ignore_errors=True)


def on_node(path: Path) -> None:
    """Runs one node's torchrun for as long as the job's folder exists."""
    folder = JobFolder(path)

    def is_wanted() -> bool:
        select.select([], [], [], TICK)
        return folder.spec.exists()

    status = _supervise(channel.load(folder.spec, JobSpec).torchrun, is_wanted)
    sys.exit(0 if status == 0 else 1)


def _supervise(command: list[str], is_wanted: Callable[[], bool]) -> int | None:
    """Returns the command's status, or None if it was still running when no longer wanted."""
    processes.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        return 127
    try:
        while child.poll() is None and is_wanted():
            pass
        return child.returncode
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        processes.kill_descendants()
