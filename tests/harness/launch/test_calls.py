"""Calls that go well, and what ranks see."""

import os
import sys
import threading

import psutil
import pytest
from support import my_rank, sum_of_ranks

import multirank

STATE = []


def test_a_closure_runs_under_torchrun_and_values_come_back_in_rank_order(either):
    offset = 10

    def body(factor, *, fn):
        commands = [" ".join(process.cmdline()) for process in psutil.Process().parents()]
        assert any("torch.distributed.run" in command for command in commands)
        return my_rank() * factor + offset, sum_of_ranks(), str(multirank.device()), fn

    assert either(body, 2, nproc=3, fn="x") == [(value, 3, "cpu", "x") for value in (10, 12, 14)]


def leave_state_behind():
    import torch

    seen = len(STATE), torch.get_default_dtype() == torch.float32, os.environ.get("LEFT")
    draw = torch.rand(1).item()
    STATE.append(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    os.environ["LEFT"] = "behind"
    return seen, os.getpid(), draw


def test_each_call_has_processes_that_no_other_has_used(warm):
    seen, pids, draws = zip(*warm(leave_state_behind), *warm(leave_state_behind), strict=True)
    assert set(seen) == {(0, True, None)}
    assert len(set(pids)) == len(set(draws)) == 4


def test_a_narrow_call_after_a_wide_one_sees_its_own_size(warm):
    warm(my_rank, nproc=3)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert warm(lambda: [os.environ[name] for name in names], nproc=1) == [["0", "0", "1", "1"]]


def test_ranks_see_the_callers_surroundings_as_they_are_at_the_call(either, monkeypatch, tmp_path):
    monkeypatch.setenv("GONE", "soon")
    if either._launcher.options.launch == "warm":
        either(my_rank)
    folder = tmp_path / ("with spaces " + "x" * 200) / ("y" * 200)
    folder.mkdir(parents=True)
    (folder / "just_written.py").write_text("VALUE = 5")
    monkeypatch.delenv("GONE")
    monkeypatch.setenv("FRESH", "café")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)

    def look():
        import just_written

        return os.environ.get("GONE"), os.environ["FRESH"], os.getcwd(), just_written.VALUE

    assert either(look) == [(None, "café", str(folder), 5)] * 2


@pytest.mark.slow
def test_a_variable_that_is_read_at_import_is_honoured_warm(warm, monkeypatch):
    def look():
        import logging

        import torch._inductor.config

        logs = logging.getLogger("torch._dynamo").isEnabledFor(logging.DEBUG)
        return logs, torch._inductor.config.max_autotune

    assert warm(look, nproc=1) == [(False, False)]
    with monkeypatch.context() as changed:
        changed.setenv("TORCH_LOGS", "+dynamo")
        changed.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
        assert warm(look, nproc=1) == [(True, True)]
    assert warm(look, nproc=1) == [(False, False)]


def test_an_outer_torchrun_or_slurm_job_does_not_leak_in(either, monkeypatch):
    outer = {
        "RANK": "7",
        "LOCAL_RANK": "7",
        "WORLD_SIZE": "64",
        "GROUP_RANK": "3",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PET_NNODES": "8",
        "PET_STANDALONE": "1",
        "SLURM_PROCID": "7",
        "SLURM_NTASKS": "64",
    }
    for name, value in outer.items():
        monkeypatch.setenv(name, value)

    def join_again():
        import torch.distributed as dist

        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        return sum_of_ranks(), os.environ["GROUP_RANK"]

    assert either(join_again) == [(1, "0")] * 2


def test_only_this_user_can_reach_a_job_and_nothing_listens_beyond_loopback(either):
    def look():
        parent, *above = psutil.Process().parents()[:3]  # as far as torchrun, if warm
        family = (psutil.Process(), parent, *above)
        sockets = [s for process in family for s in process.net_connections("inet")]
        folder = os.stat(parent.cmdline()[-1])
        return {s.laddr.ip for s in sockets}, folder.st_mode & 0o777, folder.st_uid

    for addresses, mode, owner in either(look):
        assert addresses <= {"127.0.0.1", "::1"}
        assert (mode, owner) == (0o700, os.getuid())


def test_a_large_value_and_tensors_come_back(either):
    def body():
        import torch

        return b"x" * 100_000_000, torch.arange(3) + my_rank()

    assert [(len(b), t.tolist()) for b, t in either(body)] == [
        (10**8, [0, 1, 2]),
        (10**8, [1, 2, 3]),
    ]


def test_the_timeout_starts_with_the_function(cold):
    assert cold(my_rank, timeout=1) == [0, 1]


def test_a_simulated_rank_is_one_of_many(either):
    def body(width):
        import torch
        import torch.distributed as dist

        gathered = torch.empty(dist.get_world_size() * width)
        dist.all_gather_into_tensor(gathered, torch.ones(width))
        return dist.get_rank(), os.environ["RANK"], len(gathered)

    assert either.simulate(body, 3, world_size=512, rank=511) == (511, "511", 1536)


def test_a_simulated_rank_is_blamed_under_its_own_number(warm):
    with pytest.raises(multirank.RankError, match="rank 4 failed: ZeroDivisionError") as raised:
        warm.simulate(lambda: 1 / 0, world_size=64, rank=4)
    assert raised.value.rank == 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: run(my_rank, nproc=0), "nproc must be a whole number from 1 to 64, not 0"),
        (lambda run: run(my_rank, nproc=65), "nproc must be a whole number from 1 to 64, not 65"),
        (lambda run: run(my_rank, nproc="2"), "nproc must be"),
        (lambda run: run(my_rank, timeout=0), "timeout must be a positive number"),
        (lambda run: run("train.py"), "use torchrun.script"),
        (lambda run: run(print, 1, threading.Lock()), "argument 2 cannot be pickled"),
        (lambda run: run(print, file=threading.Lock()), "argument 'file' cannot be pickled"),
        (lambda run: run.script("no such.py"), "there is no script at .*no such.py"),
        (lambda run: run.simulate(my_rank, world_size=4, rank=4), "rank must be .* 0 to 3"),
    ],
)
def test_a_bad_call_is_refused_before_anything_starts(torchrun_with, call, cause):
    before = psutil.Process().children()
    with pytest.raises(multirank.LaunchError, match=cause):
        call(torchrun_with())
    assert psutil.Process().children() == before


def test_device_outside_a_rank_says_so():
    with pytest.raises(RuntimeError, match="only inside a rank"):
        multirank.device()


def test_a_wider_call_imports_nothing_again(warm):
    def look():
        names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return psutil.Process().parents()[1].pid, [int(os.environ[name]) for name in names]

    importers = {pid for pid, _ in warm(look)}
    wider = warm(look, nproc=7)
    assert {pid for pid, _ in wider} == importers
    assert [variables for _, variables in wider] == [[rank, rank, 7] for rank in range(7)]


@pytest.mark.slow
def test_an_import_that_looks_at_its_rank_sees_its_own(torchrun_with, tmp_path, monkeypatch):
    (tmp_path / "knows_its_rank.py").write_text("import os\nRANK = os.environ['RANK']")
    monkeypatch.syspath_prepend(tmp_path)
    torchrun = torchrun_with(launch="warm", preload=("knows_its_rank",))
    assert torchrun(lambda: sys.modules["knows_its_rank"].RANK, nproc=3) == ["0", "1", "2"]


def test_many_calls_leave_nothing_behind(warm):
    def parents():
        parent = psutil.Process().parent()
        folder = parent.cmdline()[-1]
        calls = [name for name in os.listdir(folder) if name.startswith("call-")]
        return parent.pid, parent.num_fds(), len(parent.children()), len(calls)

    first, open_files = warm(parents), psutil.Process().num_fds()
    for _ in range(30):
        warm(sys.getrecursionlimit)
    assert (warm(parents), psutil.Process().num_fds()) == (first, open_files)


@pytest.mark.parametrize("breaks", ["os.mkfifo", "subprocess.Popen"])
def test_a_launch_that_fails_leaves_no_folder(torchrun_with, monkeypatch, tmp_path, breaks):
    def refuse(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(breaks, refuse)
    with pytest.raises(multirank.LaunchError, match=r"could not be started: .*No space left"):
        torchrun_with()(my_rank)
    assert list(tmp_path.iterdir()) == []
