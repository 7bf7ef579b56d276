"""Ending the processes that this one started, and no others."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes descendants whose parent dies children of this process, so that none escapes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(patience: float = 10.0) -> bool:
    """Kills and reaps every descendant. Returns whether any was still running."""
    found = False
    deadline = time.monotonic() + patience
    while _reap() and time.monotonic() < deadline:
        found = True
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
    return found


def _reap() -> bool:
    """Reaps the children that have ended. Returns whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def signal_main_thread(pid: int, number: int) -> None:
    """As a stopped process goes on, any thread may take a signal, while the main one runs ahead."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):  # glibc has it from 2.30
        tgkill(pid, pid, number)
    else:
        os.kill(pid, number)
