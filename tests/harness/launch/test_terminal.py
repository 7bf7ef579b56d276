"""Live output and the debugger, in a real terminal."""

import sys
import time

import pexpect
import psutil
import pytest

pytestmark = pytest.mark.slow

TESTS = """
import os, pathlib, time
import pytest

def test_starts_the_ranks(torchrun): torchrun(int)

def test_prints(torchrun):
    def body():
        print("hello from", os.environ["RANK"])
        while not pathlib.Path("seen").exists():
            time.sleep(0.05)
        print("no newline", end="")
    torchrun(body)

@pytest.mark.timeout(4)
def test_stops(torchrun):
    def body():
        import torch, torch.distributed as dist
        mine = torch.tensor(10 + dist.get_rank())
        breakpoint()
        dist.all_reduce(mine)
        return int(mine)
    assert torchrun(body, timeout=2) == [111, 111]

def test_expects_it(torchrun):
    with pytest.raises(ZeroDivisionError):
        torchrun(lambda: 1 / 0)

def test_fails(torchrun):
    def body():
        import torch.distributed as dist
        secret = 41 + dist.get_rank()
        assert secret != 42
        dist.barrier()
    torchrun(body)

def test_fails_in_pytest():
    here = "in pytest"
    assert not here

def test_after(torchrun): torchrun(int)
"""


@pytest.fixture
def terminal(project):
    project.makepyfile(test_it=TESTS)
    opened = []

    def run(*options):
        words = ["-m", "pytest", "--multirank-device=cpu", "--color=no", *options]
        opened.append(pexpect.spawn(sys.executable, words, encoding="utf-8", timeout=120))
        return opened[-1]

    yield run
    for child in opened:
        child.close(force=True)


def say(child, prompt, line):
    child.expect_exact(prompt)
    child.sendline(line)


def test_output_appears_as_it_is_printed(terminal, project):
    child = terminal("-s", "-k", "prints")
    child.expect_exact("[rank 1] hello from 1")
    (project.path / "seen").touch()
    child.expect_exact("[rank 1] no newline")
    child.expect("1 passed")


def test_breakpoints_on_both_ranks_hold_off_every_timeout_and_open_no_port(terminal):
    child = terminal("-k", "starts or stops", "-p", "no:rerunfailures")  # which opens one itself
    for turn in range(2):
        child.expect(r"-> dist.all_reduce\(mine\)\s+\(Pdb rank (\d)\) ")
        rank = int(child.match[1])
        if turn == 0:
            family = psutil.Process(child.pid).children(recursive=True)
            ours = [p for p in (psutil.Process(child.pid), *family) if p.children()]
            listening = [s for p in ours for s in p.net_connections("inet") if s.status == "LISTEN"]
            assert listening == []
            time.sleep(5)
        child.sendline("p int(mine)")
        child.expect_exact(f"{10 + rank}\r\n")
        say(child, f"(Pdb rank {rank}) ", "mine += 45")
        say(child, f"(Pdb rank {rank}) ", "continue")
    child.expect("2 passed")


def test_pdb_stops_in_the_frame_of_the_rank_that_failed(terminal):
    child = terminal("--pdb", "-k", "expects or fails or after")
    child.expect_exact("entering PDB on rank 1")
    assert "(Pdb" not in child.before
    child.expect_exact("-> assert secret != 42")
    say(child, "(Pdb rank 1) ", "p secret * 2")
    child.expect_exact("84")
    say(child, "(Pdb rank 1) ", "continue")
    say(child, "(Pdb) ", "p here.upper()")
    child.expect_exact("IN PYTEST")
    say(child, "(Pdb) ", "continue")
    child.expect("2 failed, 2 passed")


def test_quitting_the_debugger_ends_the_run_and_the_ranks(terminal):
    child = terminal("--pdb", "--multirank-launch=cold", "-k", "fails or after")
    child.expect_exact("(Pdb rank 1) ")
    family = psutil.Process(child.pid).children(recursive=True)
    child.sendline("quit")
    child.expect("Quitting debugger")
    child.expect(pexpect.EOF)
    assert psutil.wait_procs(family, timeout=15)[1] == []


def test_a_breakpoint_with_no_terminal_fails_and_does_not_hang(project):
    project.makepyfile(test_it=TESTS)
    result = project.runpytest_subprocess("--multirank-device=cpu", "-k", "starts or stops")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*BdbQuit*"])
