"""Placement and leases, with pretend GPUs: names in a list, on which nothing computes."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import threading
import time
import types

import pytest
from support import eventually

from multirank import LaunchError, cli
from multirank.base import machine
from multirank.launch import channel, protocol
from multirank.launch.driver.call import Call, Outcome
from multirank.launch.driver.job import Job
from multirank.launch.driver.launcher import Launcher
from multirank.launch.gpus import hardware, leases, placement
from multirank.launch.options import Cluster, Options
from multirank.launch.worker import forks
from multirank.plugin.fixture import LAUNCHES, Torchrun

EIGHT = [f"GPU-{index}" for index in range(8)]
spawn = multiprocessing.get_context("spawn")


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    monkeypatch.setenv("MULTIRANK_GPU_POOL", str(tmp_path / "pool"))

    def have(count):
        gpus = hardware.identify([["Pretend", uuid] for uuid in EIGHT[:count]], None)
        monkeypatch.setattr(hardware, "detect", lambda: hardware.Hardware(gpus))

    return have


@pytest.fixture
def orders(monkeypatch):
    """Catches what ranks would be told. `orders.refuse` says which calls fail."""

    class Orders(list):
        refuse = staticmethod(lambda spec, job: False)

    seen = Orders()

    def run(call):
        seen.append(call._spec)
        error = RuntimeError("refused") if seen.refuse(call._spec, call._job) else None
        return Outcome([{}] * call._request.nproc, error, began=True, tidy=True)

    def ready(job, seconds):
        job.ready[0] = protocol.Ready([], "", [])

    monkeypatch.setattr(Call, "run", run)
    monkeypatch.setattr(Job, "wait_until_ready", ready)
    return seen


@pytest.fixture
def torchrun_with(request):
    """For a test of its own, so that this one is not counted as having run on a GPU."""
    item = pytest.Function.from_parent(request.node.parent, name="pretend", callobj=lambda: None)
    with contextlib.ExitStack() as stack:

        def make(**options):
            launcher = stack.enter_context(contextlib.closing(Launcher(Options(**options))))
            return Torchrun(launcher, item)

        make.launches = lambda: item.stash[LAUNCHES]
        yield make


def hold(gpus, count, folder, log, name, seconds):
    with leases.lease(gpus, count, folder) as held:
        log.put((name, held, time.monotonic()))
        time.sleep(seconds)


def test_eight_gpus_serve_four_workers_at_once_and_come_back_when_they_die(tmp_path):
    log = spawn.Queue()
    workers = [
        spawn.Process(target=hold, args=(EIGHT, 2, tmp_path, log, n, 1000)) for n in range(4)
    ]
    try:
        for worker in workers:
            worker.start()
        assert sorted(gpu for _ in workers for gpu in log.get(timeout=60)[1]) == EIGHT
    finally:
        for worker in workers:
            worker.kill()
    with leases.lease(EIGHT, 8, tmp_path) as held:
        assert held == EIGHT


def test_a_waiter_that_dies_does_not_block_the_queue(tmp_path):
    with leases.lease(EIGHT, 1, tmp_path):
        waiter = spawn.Process(target=hold, args=(EIGHT, 8, tmp_path, None, "wide", 0))
        waiter.start()
        assert eventually(lambda: list(tmp_path.glob("ticket-*")), 60)
        waiter.kill()
        with leases.lease(EIGHT, 7, tmp_path) as held:
            assert held == EIGHT[1:]


def test_a_wide_lease_is_not_overtaken_and_does_not_block_other_gpus(tmp_path):
    order = []

    def take(name, count):
        with leases.lease(EIGHT[:4], count, tmp_path):
            order.append(name)

    waiters = [threading.Thread(target=take, args=args) for args in (("wide", 4), ("narrow", 1))]
    with leases.lease(EIGHT[:4], 2, tmp_path):
        for queued, waiter in enumerate(waiters, start=1):
            waiter.start()
            assert eventually(lambda n=queued: len(list(tmp_path.glob("ticket-*"))) == n)
        with leases.lease(EIGHT[4:], 4, tmp_path):
            assert order == []
    for waiter in waiters:
        waiter.join(30)
    assert order == ["wide", "narrow"]


def test_mixed_widths_never_share_and_never_deadlock(tmp_path):
    busy, clashes = set(), []

    def work(count):
        for _ in range(8):
            with leases.lease(EIGHT, count, tmp_path) as held:
                clashes.extend(busy.intersection(held))
                busy.update(held)
                time.sleep(0.005)
                busy.difference_update(held)

    threads = [threading.Thread(target=work, args=(n,), daemon=True) for n in (1, 2, 3, 5, 5, 8)]
    for thread in threads:
        thread.start()
    assert eventually(lambda: not any(thread.is_alive() for thread in threads), 60)
    assert clashes == []


def test_a_gpu_is_the_same_by_index_and_by_uuid():
    by_index = hardware.identify([["H", "aaa"], ["H", "bbb"]], "5, 2")
    by_uuid = hardware.identify([["H", "bbb"]], "GPU-bbb")
    assert [gpu.selector for gpu in (*by_index, *by_uuid)] == ["5", "2", "GPU-bbb"]
    assert by_index[1].identity == by_uuid[0].identity != by_index[0].identity


def test_auto_gives_each_rank_a_gpu_and_else_shares_them(torchrun_with, pretend, orders):
    pretend(2)
    torchrun = torchrun_with(launch="cold")
    with leases.lease(EIGHT[:2], 1, leases.default_folder()):
        torchrun(print, nproc=1)
    torchrun(print, nproc=2)
    torchrun(print, nproc=4)
    torchrun(print, nproc=3)
    visible = [order.variables["CUDA_VISIBLE_DEVICES"] for order in orders]
    assert visible == ["1", "0,1", "0", "0,1", "0,1"]  # the third is the probe
    places = [(one.where.backend, one.where.shared) for one in torchrun_with.launches()]
    assert places == [("nccl", False), ("nccl", False), ("staged", True), ("staged", True)]


def test_if_sharing_fails_auto_takes_the_cpu_and_cuda_skips(torchrun_with, pretend, orders):
    pretend(1)
    orders.refuse = lambda spec, job: spec.backend == "staged"
    torchrun = torchrun_with(launch="cold")
    torchrun(print)
    assert torchrun_with.launches()[-1].where == placement.CPU
    assert torchrun._launcher.notes == [
        "ranks cannot share a GPU over staged: refused",
        "calls with more ranks than there are GPUs ran on the CPU",
    ]
    with pytest.raises(pytest.skip.Exception, match="needs 2 GPUs, and 1 are visible"):
        torchrun_with(device="cuda")(print)


def test_share_gpus_tries_nccl_first(torchrun_with, pretend, orders):
    pretend(1)
    orders.refuse = lambda spec, job: spec.backend == "nccl"
    torchrun_with(device="cuda", launch="cold", share_gpus=True)(print, nproc=4)
    assert [order.backend for order in orders] == ["nccl", "staged", "staged"]
    assert orders[0].variables["NCCL_NVLS_ENABLE"] == "0"
    assert (orders[-1].device, orders[-1].gpus) == ("cuda", 1)


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_nodes_with_too_few_gpus_share_them(
    torchrun_with, pretend, orders, monkeypatch, tmp_path, device
):
    def run(call, others=Call.run):
        outcome = others(call)
        return Outcome([4, 2], began=True, tidy=True) if call._spec.device == "cpu" else outcome

    monkeypatch.setattr(Call, "run", run)
    pretend(0 if device == "cuda" else 8)  # where pytest runs
    cluster = Cluster(("true",), 2, tmp_path)
    torchrun = torchrun_with(device=device, cluster=cluster)
    torchrun(print, nproc=4)
    torchrun(print, nproc=6)
    places = [(one.where.backend, one.where.gpus) for one in torchrun_with.launches()]
    assert places == [("nccl", 2), ("staged", 2)]
    assert orders[0].variables.get("CUDA_VISIBLE_DEVICES") != ""  # the nodes' count of their GPUs

    orders.refuse = lambda spec, job: spec.backend == "staged"
    with pytest.raises(pytest.skip.Exception, match="needs 6 GPUs, and 4 are visible"):
        torchrun_with(device="cuda", cluster=cluster)(print, nproc=6)


def test_doctor_says_why_a_gpu_goes_unused(pretend, orders, monkeypatch, capsys):
    pretend(1)
    orders.refuse = lambda spec, job: spec.backend == "staged"
    assert cli.main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "ranks cannot share a GPU over staged: refused" in said
    assert "this machine has a GPU, and tests would run on the CPU" in said
    unusable = hardware.Hardware(why_none="this torch is a CPU build", unused=True)
    monkeypatch.setattr(hardware, "detect", lambda: unusable)
    cli.main(["doctor"])
    assert "would run on the CPU: this torch is a CPU build" in capsys.readouterr().out


@pytest.mark.parametrize("simulated", [False, True])
def test_forks_that_fail_the_probe_make_calls_cold(torchrun_with, pretend, orders, simulated):
    def is_a_real_collective_of_forks(spec, job):
        return channel.load(job.folder.spec, protocol.JobSpec).preload and spec.backend == "nccl"

    pretend(2)
    orders.refuse = is_a_real_collective_of_forks
    torchrun = torchrun_with(device="cuda")
    torchrun.simulate(print, world_size=8) if simulated else torchrun(print)
    assert torchrun_with.launches()[-1].mode == "cold"
    why = "calls on cuda are cold: forked ranks failed a collective: refused"
    assert torchrun._launcher.notes == [why]
    with pytest.raises(LaunchError, match="cannot launch warm on cuda"):
        torchrun_with(device="cuda", launch="warm")(print)


def test_the_containers_tf32_is_overruled_where_numbers_count(
    torchrun_with, pretend, orders, monkeypatch
):
    pretend(2)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    torchrun_with(launch="cold")(print)
    torchrun_with(launch="cold", exact=True)(print)
    found = [(one.exact, one.variables["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"]) for one in orders]
    assert found == [(False, "1"), (True, "0")]


IMPORTS = {
    "fine": "",
    "asks": "import torch; KIND = torch.cuda.get_device_capability()",
    "computes": "import os; os.environ['STARTED'] = '1'",
    "imports_it": "import computes",
}


def import_beside_a_pretend_gpu(alike):
    import torch

    def properties(device=None):
        os.environ["STARTED"] = "1"
        return types.SimpleNamespace(major=9, minor=0)

    torch.cuda.get_device_properties = properties
    torch.cuda._is_in_bad_fork = lambda: "STARTED" in os.environ
    left_out = forks.import_sparing_cuda(list(IMPORTS), importlib.import_module, alike)
    assert torch.cuda.get_device_properties is properties
    return left_out, getattr(sys.modules.get("asks"), "KIND", None), "STARTED" in os.environ


def test_an_import_that_only_asks_about_the_gpu_is_preloaded(warm, tmp_path, monkeypatch):
    for name, text in IMPORTS.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    computing = ["computes", "imports_it"]
    assert warm(import_beside_a_pretend_gpu, True, nproc=1) == [(computing, (9, 0), False)]
    assert warm(import_beside_a_pretend_gpu, False, nproc=1) == [
        (["asks", *computing], None, False)
    ]


@pytest.mark.parametrize(("gpus", "nproc", "workers"), [(8, 2, 4), (8, 4, 2), (3, 2, 1), (1, 2, 1)])
def test_as_many_workers_as_fit(pretend, monkeypatch, gpus, nproc, workers):
    pretend(gpus)
    monkeypatch.setattr(machine, "cores", lambda: 6)
    monkeypatch.setattr(placement, "_MEMORY_FOR_A_WORKER", 1)
    assert placement.workers_that_fit(Options(nproc=nproc)) == workers
