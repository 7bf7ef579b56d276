"""Each fault is injected on rank 1 while rank 0 waits, so that blaming rank 0 would be easy."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import is_alive, my_rank, sum_of_ranks

from multirank import LaunchError, RankError, RankTimeout
from multirank.base import output
from multirank.bugs import marker


@pytest.fixture(autouse=True)
def the_next_call_runs_normally(request, warm):
    yield
    if "warm" in request.node.name:  # cold calls share nothing
        assert warm(sum_of_ranks) == [1, 1]


def on_rank_one(fault, others=sum_of_ranks):
    sum_of_ranks()
    return fault() if my_rank() == 1 else others()


def fits(error, **signature):
    bug = marker.parse(["a/b#1"], {"when": "torch>=2", **signature})
    return bug.fits(error.multirank_failure)


def abort_with_last_words():
    os.write(2, b"terminate called after throwing EnforceNotMet\n")
    os.abort()


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def raise_(error):
    raise error


def lose_the_connection_then_raise():
    import torch.distributed as dist

    dist.destroy_process_group()
    time.sleep(0.5)
    raise KeyError("the real cause")


FAULTS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
    "segfault": (lambda: ctypes.string_at(0), r"(?s)was killed by SIGSEGV.*in string_at"),
    "abort": (abort_with_last_words, r"(?s)was killed by SIGABRT.*EnforceNotMet"),
    "exit0": (lambda: os._exit(0), "exited with status 0 before it returned"),
    "sysexit0": (lambda: sys.exit(0), "SystemExit: 0"),
    "raises": (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
    "raises_late": (lose_the_connection_then_raise, "the real cause"),
    "unpicklable_error": (lambda: raise_(Unpicklable()), "Unpicklable: holds a lock"),
    "pytest_fail": (lambda: pytest.fail("said so"), "Failed: said so"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_rank_at_fault_is_blamed(either, name):
    fault, signature = FAULTS[name]
    with pytest.raises(RankError, match=signature) as raised:
        either(on_rank_one, fault)
    assert not isinstance(raised.value, RankTimeout)
    assert raised.value.rank == 1
    assert str(raised.value).startswith("rank 1 ")
    assert fits(raised.value, match=signature)


def test_a_failure_does_not_wait_for_ranks_that_sleep(either):
    with pytest.raises(RankError, match="ZeroDivisionError"):
        either(on_rank_one, lambda: 1 / 0, lambda: time.sleep(10**6), timeout=10**6)


def test_a_closures_traceback_has_its_source_but_its_signature_does_not(warm):
    with pytest.raises(RankError, match="telltale") as raised:
        warm(lambda: ("telltale", 1 / 0))
    assert not fits(raised.value, match="telltale")
    assert fits(raised.value, match="division by zero", where="test_faults")


def hang():
    time.sleep(10**6)


def stop_and_ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("fault", [hang, stop_and_ignore_sigterm])
def test_a_hang_shows_every_stack(either, fault):
    with pytest.raises(RankTimeout, match=r"^timed out after 1 s") as raised:
        either(on_rank_one, fault, timeout=1)
    waiting, stuck = str(raised.value).split("--- rank 1")
    assert raised.value.rank == 1
    assert "in all_reduce" in waiting
    assert f"in {fault.__name__}" in stuck
    assert "Current thread" in stuck  # taken by the stuck thread, which so could not move on
    assert fits(raised.value, match="RankTimeout: timed out", where="^all_reduce$")


def test_what_a_rank_leaves_running_is_ended_and_does_not_hold_up_the_call(either):
    def litter():
        threading.Thread(target=hang).start()
        return subprocess.Popen(["sleep", "1000"], start_new_session=True).pid, os.getpid()

    assert not any(is_alive(pid) for pids in either(litter) for pid in pids)


def test_a_return_value_that_cannot_be_pickled(either):
    with pytest.raises(RankError, match="rank 1 returned a value that cannot be pickled") as raised:
        either(on_rank_one, threading.Lock, my_rank)
    assert not fits(raised.value, match="pickle")


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_values_that_cannot_be_unpickled_at_the_other_end(warm):
    with pytest.raises(RankError, match="rank 1 returned a value that cannot be unpickled"):
        warm(on_rank_one, Unloadable, my_rank)
    with pytest.raises(RankError, match="could not start: ValueError") as raised:
        warm(print, Unloadable())
    assert not fits(raised.value, match="not a number")


def test_a_flood_of_output_keeps_its_head_and_tail(either, request):
    def flood():
        os.write(1, b"first \xff\xfe\n")
        for _ in range(40):
            os.write(1, b"x" * 2**20)
        print("last")

    request.config.option.capture, capture = "fd", request.config.option.capture
    either(flood)
    request.config.option.capture = capture
    sections = {key: text for _, key, text in request.node._report_sections}
    text = sections["stdout of rank 1"]
    assert "first \ufffd\ufffd\n" in text[:500]
    assert text.endswith("xlast\n")
    assert "bytes left out" in text
    assert len(text) < output.LIMIT + 100


@pytest.mark.slow  # the rank that waits for the other is given its time to fail
def test_a_skip_on_one_rank_skips_the_test(either):
    with pytest.raises(pytest.skip.Exception, match="no such kernel"):
        either(on_rank_one, lambda: pytest.skip("no such kernel"))


def test_a_skip_on_every_rank_waits_for_nothing(warm, monkeypatch):
    monkeypatch.setattr("multirank.launch.driver.call.GRACE", 3600)
    with pytest.raises(pytest.skip.Exception, match="no such kernel"):
        warm(lambda: pytest.skip("no such kernel"))


@pytest.mark.parametrize("give_up", [pytest.skip, pytest.xfail], ids=["skip", "xfail"])
def test_a_skip_does_not_hide_a_failure_that_comes_a_moment_later(warm, give_up):
    def body():
        if os.environ["RANK"] == "0":
            give_up("no such kernel")
        time.sleep(0.3)
        raise ValueError("the real failure")

    with pytest.raises(BaseException, match="rank 1 failed: ValueError: the real failure"):
        warm(body)


@pytest.mark.parametrize(
    ("generation", "cause"),
    [(0, "the parent of rank 1 was killed by SIGKILL"), (1, "torchrun was killed by SIGKILL")],
    ids=["parent", "torchrun"],
)
@pytest.mark.slow
def test_the_launcher_dies(either, tmp_path, generation, cause):
    def kill_ancestor():
        parent, *above = psutil.Process().parents()
        torchrun = next(p for p in above if "torch.distributed.run" in p.cmdline())
        family = [torchrun, *torchrun.children(recursive=True)]
        (tmp_path / "pids").write_text(" ".join(str(process.pid) for process in family))
        (parent, torchrun)[generation].kill()
        hang()

    with pytest.raises(LaunchError, match=cause):
        either(on_rank_one, kill_ancestor)
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@pytest.mark.slow
def test_a_parent_that_dies_between_calls_costs_no_test(warm):
    os.kill(warm(os.getppid)[1], signal.SIGKILL)
    assert warm(sum_of_ranks) == [1, 1]
