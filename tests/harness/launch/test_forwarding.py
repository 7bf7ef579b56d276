"""Code on a rank behaves as it would in the test itself."""

import json
import logging
import threading
import unittest
import warnings

import pytest
from support import my_rank, sum_of_ranks

from multirank import RankError
from multirank.launch.worker import forwarding
from multirank.plugin import progress

CPU = "--multirank-device=cpu"


class Refusal(ValueError):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code


def raise_(make):
    raise make()


@pytest.mark.parametrize(
    ("make", "kind", "attributes"),
    [
        (lambda: ValueError("no"), ValueError, {}),
        (lambda: KeyError("no"), LookupError, {}),
        (lambda: Refusal(7, why="no"), Refusal, {"code": 7}),
        (lambda: FileNotFoundError(2, "no", "a"), FileNotFoundError, {"errno": 2, "filename": "a"}),
        (lambda: json.JSONDecodeError("no", "x", 0), json.JSONDecodeError, {"pos": 0}),
        (lambda: UnicodeDecodeError("no", b"x", 0, 1, "no"), UnicodeDecodeError, {}),
        (lambda: SyntaxError("no"), SyntaxError, {}),
        (lambda: AssertionError("no"), AssertionError, {}),
    ],
)
def test_an_exception_keeps_its_class(warm, make, kind, attributes):
    with pytest.raises(kind, match=r"^rank \d failed: .*no") as raised:
        warm(raise_, make)
    assert isinstance(raised.value, RankError)
    assert "in raise_" in raised.exconly()
    assert {name: getattr(raised.value, name) for name in attributes} == attributes


def test_a_class_of_the_test_itself_and_a_class_that_only_the_rank_has(warm):
    class Local(Exception):
        pass

    with pytest.raises(Local):
        warm(raise_, Local)
    with pytest.raises(ArithmeticError, match="Theirs"):
        warm(raise_, lambda: type("Theirs", (ArithmeticError,), {"__module__": "elsewhere"})())


def test_a_ranks_interrupt_does_not_end_pytest_and_a_failed_start_is_no_value_error(warm):
    with pytest.raises(RankError, match="KeyboardInterrupt") as raised:
        warm(raise_, KeyboardInterrupt)
    assert not isinstance(raised.value, KeyboardInterrupt)

    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(RankError, match="could not start") as raised:
        warm(print, Unloadable())
    assert not isinstance(raised.value, ValueError)


def test_unittests_skip_skips(warm):
    with pytest.raises(pytest.skip.Exception, match="not today"):
        warm(raise_, lambda: unittest.SkipTest("not today"))


def warn():
    for _ in range(3):
        warnings.warn("going away", DeprecationWarning, stacklevel=1)


def test_a_warning_comes_once(either):
    with pytest.warns(DeprecationWarning, match="going away") as caught:
        either(warn)
    assert [one.filename for one in caught if "going away" in str(one.message)] == [__file__]


@pytest.mark.filterwarnings("error:going away:DeprecationWarning:test_forwarding")
def test_a_filter_makes_a_warning_an_error_but_it_hides_no_failure(warm):
    with pytest.raises(DeprecationWarning, match="going away"):
        warm(warn)
    with pytest.raises(ZeroDivisionError):
        warm(lambda: (warn(), 1 / 0))


def test_an_exception_in_a_thread_is_a_warning(warm):
    def body():
        thread = threading.Thread(target=lambda: 1 / 0, name="loader")
        thread.start()
        thread.join()

    kind = pytest.PytestUnhandledThreadExceptionWarning
    with pytest.warns(kind, match="(?s)in thread loader.*ZeroDivisionError") as caught:
        warm(body)
    assert len(caught) == 1


def log():
    logging.getLogger("ours").debug("detail")
    logging.getLogger("ours.part").info("step %d", my_rank(), extra={"loss": 0.5})
    logging.getLogger("other").info("chatter")
    try:
        raise KeyError("lost")
    except KeyError:
        logging.getLogger("other").exception("went on")


def test_caplog_has_the_records_at_the_level_that_the_test_set(either, caplog):
    caplog.set_level(logging.INFO, logger="ours")
    either(log)
    found = sorted((record.rank, record.name, record.message) for record in caplog.records)
    assert found == [
        (rank, name, text)
        for rank in (0, 1)
        for name, text in (("other", "went on"), ("ours.part", f"step {rank}"))
    ]
    assert {getattr(record, "loss", None) for record in caplog.records} == {0.5, None}
    assert "KeyError: 'lost'" in caplog.text


def test_a_logger_of_torchs_is_heard_when_the_test_asks(warm, caplog):
    def body():
        logging.getLogger("torch._dynamo").debug("inside")

    with caplog.at_level(logging.DEBUG, logger="torch._dynamo"):
        warm(body, nproc=1)
    assert caplog.messages == ["inside"]


def test_a_flood_of_records_is_cut_and_says_so(warm, caplog):
    with pytest.warns(UserWarning, match="after the first 10,000 are left out"):
        warm(lambda: [logging.warning("again") for _ in range(forwarding.MOST + 5)], nproc=1)
    assert len(caplog.records) == forwarding.MOST


class TestMovedOver(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def _ranks(self, warm):
        self.torchrun = warm

    def setUp(self):
        self.expected = 1

    def on_a_rank(self, offset):
        self.assertEqual(sum_of_ranks() + offset, self.expected)

    def test_a_method_can_be_the_function(self):
        self.torchrun(self.on_a_rank, 0)
        with self.assertRaisesRegex(AssertionError, "2 != 1"):
            self.torchrun(self.on_a_rank, 1)


PROJECT = """
import os, pathlib, time, warnings
import pytest
import library

@pytest.fixture(scope="module")
def prepared(session_torchrun):
    return session_torchrun(library.on_a_rank, nproc=2)

def test_first(prepared): assert prepared == ["first", "other"]
def test_second(prepared): assert prepared == ["first", "other"]

@pytest.mark.xfail(raises=ValueError, strict=True)
def test_expected(torchrun): torchrun(int, "x")

def test_warns(torchrun): torchrun(lambda: warnings.warn("going away", FutureWarning))
"""
LIBRARY = """
import os

def on_a_rank():
    if os.environ["RANK"] == "0":
        return "first"
    return "other"

def never():
    return 1
"""


@pytest.mark.parametrize("mode", ["warm", pytest.param("cold", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_in_another_project(project, mode):
    project.makepyfile(test_it=PROJECT, library=LIBRARY)
    cover = ["--cov=library", "--cov-branch", "--cov-report=json"]
    result = project.runpytest_subprocess(CPU, f"--multirank-launch={mode}", *cover)
    result.assert_outcomes(passed=3, xfailed=1, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "multirank: starting ranks*",
            "*warnings summary*",
            "*test_it.py:*: FutureWarning: going away",
            f"2 tests ran on cpu with gloo, {mode}",  # the second made no call of its own
        ]
    )
    measured = json.loads((project.path / "coverage.json").read_text())["files"]["library.py"]
    assert (measured["missing_lines"], measured["missing_branches"]) == ([9], [])


@pytest.mark.parametrize("method", ["signal", "thread"])
@pytest.mark.slow
def test_pytest_timeout_shows_where_the_ranks_are(project, method):
    project.makepyfile(
        """
        import time, pytest

        def asleep(): time.sleep(1000)
        def test_starts_the_ranks(torchrun): torchrun(print)

        @pytest.mark.timeout(4)
        def test_it(torchrun): torchrun(asleep)
        """
    )
    result = project.runpytest_subprocess(CPU, f"--timeout-method={method}")
    assert result.ret == 1
    stacks = ["*--- rank 0 ---*", "* in asleep", "*--- rank 1 ---*", "* in asleep"]
    result.stdout.fnmatch_lines(stacks)


def test_a_long_run_says_how_much_is_left(project, monkeypatch):
    monkeypatch.setattr(progress, "EVERY", 0)
    project.makepyfile("".join(f"def test_{n}(torchrun): pass\n" for n in range(3)))
    result = project.runpytest_inprocess(CPU)
    result.stdout.fnmatch_lines(["multirank: 2 of 3 tests done, under a minute left"])


def test_the_estimate_knows_that_cheap_tests_come_first():
    earlier = {"cheap": 1.0, "dear": 30.0}
    assert progress.work_left({"cheap": 3.0}, ["dear"], earlier) == 60
    assert progress.work_left({"cheap": 1.0, "new": 5.0}, ["dear", "newer"], earlier) == 35
