"""Several machines, played by a prefix that starts two nodes on loopback."""

import os
import signal
import sys

import psutil
import pytest
from support import eventually, is_alive, my_rank, sum_of_ranks

from multirank import LaunchError, RankError
from multirank.launch.driver import job
from multirank.launch.options import Cluster

PREFIX = """
import os, subprocess, sys
count, command = int(sys.argv[1]), sys.argv[2:]
variables = {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
nodes = [
    subprocess.Popen(command, env=os.environ | variables | {"NODE": str(n)}) for n in range(count)
]
sys.exit(max(abs(node.wait()) for node in nodes))
"""


@pytest.fixture
def on_nodes(torchrun_with, tmp_path):
    def make(started=2, **settings):
        cluster = Cluster((sys.executable, "-c", PREFIX, str(started)), 2, tmp_path)
        return torchrun_with(cluster=cluster, **settings)

    yield make
    assert list(tmp_path.glob("multirank-*")) == []


@pytest.mark.slow
def test_ranks_are_spread_over_the_nodes(on_nodes):
    def look():
        return sum_of_ranks(), os.environ["LOCAL_RANK"], os.environ["NODE"], os.getpid()

    sums, local_ranks, nodes, pids = zip(*on_nodes()(look, nproc=4), strict=True)
    assert (sums, local_ranks) == ((6, 6, 6, 6), ("0", "1", "0", "1"))
    assert nodes in (("0", "0", "1", "1"), ("1", "1", "0", "0"))
    assert eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.slow
def test_a_failure_on_the_other_node_is_blamed(on_nodes):
    with pytest.raises(RankError, match="rank 1 failed: ZeroDivisionError"):
        on_nodes()(lambda: 1 / 0 if my_rank() else sum_of_ranks())


def test_a_node_that_never_comes_is_a_failure(on_nodes):
    with pytest.raises(LaunchError, match=r"only 0 of 2 ranks .* is a node missing"):
        on_nodes(started=1, launch_timeout=4)(my_rank)


@pytest.mark.slow
def test_a_node_that_goes_silent_is_a_failure(on_nodes, monkeypatch):
    monkeypatch.setattr(job, "SILENCE", 4)

    def freeze_my_node():
        if my_rank() == 1:
            for process in (*psutil.Process().parents()[:3], psutil.Process()):
                process.send_signal(signal.SIGSTOP)
        sum_of_ranks()

    with pytest.raises(LaunchError, match="the node of rank 1 has been silent"):
        on_nodes()(freeze_my_node, timeout=10**6)


@pytest.mark.slow
def test_ranks_need_not_divide_among_the_nodes(on_nodes):
    def look():
        return sum_of_ranks(), os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]

    assert on_nodes()(look, nproc=3) == [(3, "3", "2"), (3, "3", "2"), (3, "3", "1")]
