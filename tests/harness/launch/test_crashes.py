"""A rank that dies inside gloo is run once more. No other death is."""

import ctypes
import os
import signal
import time

import pytest
from support import my_rank

from multirank import RankError
from multirank.launch.protocol import JobFolder
from multirank.launch.worker import importer
from multirank.plugin.fixture import LAUNCHES

CRASHING = """
import ctypes, pathlib, time
import torch, torch.distributed as dist

def body(folder):
    if dist.get_rank() == 0 and not (folder / "crashed").exists():
        (folder / "crashed").touch()
        # A thread without Python, as gloo's are, jumps to nowhere.
        ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, None, None)
        time.sleep(60)
    dist.barrier()

def test_it(torchrun, tmp_path):
    torchrun(body, tmp_path)
"""


@pytest.mark.slow
def test_the_summary_and_the_results_say_that_it_was(project):
    project.makepyfile(CRASHING)
    result = project.runpytest_subprocess("--multirank-device=cpu", "--multirank-results=r.jsonl")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["a rank died inside gloo, *", "1 passed only when run again"])
    assert '"reruns":1' in (project.path / "r.jsonl").read_text()


def in_the_test():
    ctypes.string_at(0)


def crash_while_waiting():
    import threading

    import torch.distributed as dist

    if my_rank():
        time.sleep(60)
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGSEGV)).start()
    dist.barrier()


@pytest.mark.parametrize(("body", "reruns"), [(crash_while_waiting, 1), (in_the_test, 0)])
def test_a_crash_that_comes_again_fails(warm, request, body, reruns):
    with pytest.raises(RankError, match="was killed by SIGSEGV"):
        warm(body)
    assert [launch.reruns for launch in request.node.stash[LAUNCHES]] == [reruns]


def test_a_parents_death_is_seen_without_waitid_which_macos_lacked(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "waitid")
    ranks = {os.spawnlp(os.P_NOWAIT, "sh", "sh", "-c", f"exit {n}"): n for n in (0, 3)}
    statuses = set()
    while ranks:
        statuses.add(importer._first_death(JobFolder(tmp_path), ranks))
    assert statuses - {0} == {3}
