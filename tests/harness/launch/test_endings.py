"""However pytest ends, nothing that it started stays."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import eventually, heed_ctrl_c, is_alive

from multirank.results import file

STUBBORN = """
import os, pathlib, signal, subprocess, time

def body():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path("up" + os.environ["RANK"]).touch()
    time.sleep(1000)

def test_first(): pass
def test_it(torchrun): torchrun(body)
"""


@pytest.fixture
def start_pytest(project):
    started = []
    (temporary := project.path / ("temporary files " + "t" * 150)).mkdir()

    def start(*options):
        command = [sys.executable, "-m", "pytest", "--multirank-device=cpu", *options]
        environment = os.environ | {"TMPDIR": str(temporary)}
        options = {"env": environment, "stdout": subprocess.DEVNULL, "preexec_fn": heed_ctrl_c}
        started.append(psutil.Popen(command, **options))
        return started[-1]

    start.jobs = lambda: list(temporary.glob("multirank-*"))
    yield start
    for process in filter(is_alive, started):
        process.kill()


@pytest.mark.parametrize(
    ("mode", "ending"),
    [
        ("cold", "SIGINT"),
        ("cold", "SIGTERM"),
        ("cold", "SIGKILL"),
        ("warm", "SIGINT"),
        ("warm", "SIGKILL"),
    ],
)
@pytest.mark.slow
def test_pytest_is_ended_during_a_call(project, start_pytest, mode, ending):
    project.makepyfile(test_it=STUBBORN)
    process = start_pytest(f"--multirank-launch={mode}", "--multirank-results=out.jsonl")
    assert eventually(lambda: len(list(project.path.glob("up?"))) == 2, 120)
    family = process.children(recursive=True)
    assert len(family) >= 8  # the guard, torchrun, and two each of parents, ranks and sleeps
    process.send_signal(getattr(signal, ending))
    assert eventually(lambda: not any(map(is_alive, [process, *family])))
    assert start_pytest.jobs() == []
    run = file.read(project.path / "out.jsonl")
    assert (list(run.records), run.complete) == (["test_it.py::test_first"], False)


def test_pytest_is_killed_while_the_parents_are_still_importing(project, start_pytest):
    project.makepyfile(test_it=STUBBORN)
    process = start_pytest("--multirank-launch=warm")
    assert eventually(lambda: len(process.children(recursive=True)) >= 4, 120)
    family = process.children(recursive=True)
    process.kill()
    assert eventually(lambda: not any(map(is_alive, family)))


@pytest.mark.slow
def test_two_runs_share_a_machine(project, start_pytest):
    project.makepyfile(
        """
        import os, pathlib, time

        def body(run):
            import torch, torch.distributed as dist
            pathlib.Path(f"in{run}").touch()
            while len(list(pathlib.Path().glob("in*"))) < 2:  # both are on their ranks at once
                time.sleep(0.05)
            total = torch.tensor(run); dist.all_reduce(total)
            return int(total)

        def test_it(torchrun):
            assert torchrun(body, os.getpid(), timeout=120) == [2 * os.getpid()] * 2
        """
    )
    runs = [start_pytest("--multirank-launch=cold") for _ in range(2)]
    assert [run.wait(240) for run in runs] == [0, 0]
    assert start_pytest.jobs() == []
