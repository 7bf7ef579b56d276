"""Placement and leases, with pretend GPUs: names in a list, on which nothing computes."""

import multiprocessing
import os
import sys
import threading
import time

import pytest
from support import eventually

from multirank import LaunchError
from multirank.launch import hardware, leases, placement, preload
from multirank.launch.driver.call import Call, Outcome
from multirank.launch.driver.fixture import LAUNCHES
from multirank.launch.driver.job import Job
from multirank.launch.options import Options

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

    def run(call, spec):
        seen.append(spec)
        error = RuntimeError("refused") if seen.refuse(spec, call._job) else None
        return Outcome([None] * call._request.nproc, error, began=True, tidy=True)

    def ready(job, seconds):
        job.reports[0] = {"read": [], "unsafe": None, "left_out": []}

    monkeypatch.setattr(Call, "run", run)
    monkeypatch.setattr(Job, "wait_until_ready", ready)
    return seen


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


def test_auto_chooses_for_each_call(torchrun_with, pretend, orders, request):
    pretend(2)
    torchrun = torchrun_with(device="auto", launch="cold")
    with leases.lease(EIGHT[:2], 1, leases.default_folder()):
        torchrun(print, nproc=1)
    torchrun(print, nproc=2)
    torchrun(print, nproc=4)
    assert [order["env"]["CUDA_VISIBLE_DEVICES"] for order in orders] == ["1", "0,1", ""]
    backends = [(call["device"], call["backend"]) for call in request.node.stash[LAUNCHES]]
    assert backends == [("cuda", "nccl"), ("cuda", "nccl"), ("cpu", "gloo")]


def test_cuda_never_falls_back(torchrun_with, pretend):
    pretend(1)
    with pytest.raises(pytest.skip.Exception, match="needs 2 GPUs, and 1 are visible"):
        torchrun_with(device="cuda")(print)


def test_sharing_takes_the_first_backend_that_passes_the_probe(torchrun_with, pretend, orders):
    pretend(1)
    orders.refuse = lambda spec, job: spec["backend"] == "nccl"
    torchrun = torchrun_with(device="cuda", launch="cold", share_gpus=True)
    torchrun(print, nproc=4)
    assert [order["backend"] for order in orders] == ["nccl", "gloo", "gloo"]
    assert (orders[-1]["device"], orders[-1]["gpu_count"]) == ("cuda", 1)
    assert torchrun._launcher.notes[-1] == "ranks share GPUs over gloo"


def test_forks_that_fail_the_probe_make_calls_cold_and_say_why(torchrun_with, pretend, orders):
    pretend(2)
    orders.refuse = lambda spec, job: "torch" in job.folder.spec.read_text().split('"')
    torchrun = torchrun_with(device="cuda")
    torchrun(print)
    assert torchrun._launches[-1]["launch"] == "cold"
    why = "calls on cuda are cold: forked ranks failed a collective: refused"
    assert torchrun._launcher.notes == [why]
    with pytest.raises(LaunchError, match="cannot launch warm on cuda"):
        torchrun_with(device="cuda", launch="warm")(print)


def test_only_modules_that_leave_the_device_alone_are_preloaded(tmp_path, monkeypatch):
    modules = {"fine": "", "spoils": "import os; os.environ['SPOILT'] = '1'", "also_fine": ""}
    for name, text in (modules | {"imports_it": "import spoils"}).items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    kept = preload.harmless([*modules, "imports_it"], lambda: "SPOILT" in os.environ)
    assert kept == ["fine", "also_fine"]
    assert "spoils" not in sys.modules


@pytest.mark.parametrize(("gpus", "nproc", "workers"), [(8, 2, 4), (8, 4, 2), (3, 2, 1), (1, 2, 3)])
def test_as_many_workers_as_fit(pretend, monkeypatch, gpus, nproc, workers):
    pretend(gpus)
    monkeypatch.setattr(hardware, "cores", lambda: 6)
    monkeypatch.setattr(placement, "_MEMORY_FOR_A_WORKER", 1)
    assert placement.workers_that_fit(Options(nproc=nproc)) == workers
