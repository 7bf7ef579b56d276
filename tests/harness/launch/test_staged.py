"""The backend for a shared GPU, with the CPU as its device. See test_fake.py too."""

import pytest

from multirank.launch.gpus import placement

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total, dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
print(float(total))
"""


@pytest.fixture
def staged(warm, monkeypatch):
    monkeypatch.setattr(placement, "CPU", placement.Placement("cpu", "staged"))
    return warm


def test_every_collective(staged):
    def body():
        from fixtures import collectives

        return [wrong for name in collectives.ALL for wrong in collectives.wrong_dtypes(name)]

    assert staged(body, nproc=3) == [[]] * 3


def test_what_only_nccl_has(staged):
    def body():
        import torch
        import torch.distributed as dist

        rank = dist.get_rank()
        uneven = [torch.empty(size) for size in (1, 0)]
        dist.all_gather(uneven, torch.ones(1 - rank))
        dist.all_reduce(flags := torch.tensor([rank == 0, False]))
        theirs = torch.zeros(())
        for work in (dist.isend(torch.tensor(rank + 5.0), 1 - rank), dist.irecv(theirs, 1 - rank)):
            work.wait()
        return [part.tolist() for part in (*uneven, flags, theirs)]

    assert staged(body) == [[[1], [], [True, False], theirs] for theirs in (6, 5)]


def test_a_sum_with_a_factor(staged):
    def body():
        import torch
        import torch.distributed as dist

        if not hasattr(dist.ReduceOp, "unbox"):
            pytest.skip("this torch hides the factor from Python")
        dist.all_reduce(scaled := torch.ones(1), dist._make_nccl_premul_sum(0.25))
        return scaled.item()

    assert staged(body) == [0.5, 0.5]


def test_a_hang_blames_the_rank_that_is_not_waiting(staged):
    def body():
        import time

        import torch
        import torch.distributed as dist

        time.sleep(1000) if dist.get_rank() else dist.all_reduce(torch.ones(1))

    with pytest.raises(Exception, match="rank 1 is not waiting in a collective"):
        staged(body, timeout=1)


@pytest.mark.slow
def test_a_script_that_names_nccl_gets_it(staged, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert [out.split()[-1] for out in staged.script(tmp_path / "train.py")] == ["1.5", "1.5"]


def test_stages_greet_each_other_in_one_size_as_they_send_through_gloo(staged):
    def body():
        import types

        import torch
        from torch.distributed.pipelining import PipelineStage

        from multirank.standins import gloo

        sizes = [types.SimpleNamespace(tensor=value) for value in (torch.tensor(1), torch.ones(1))]
        PipelineStage._get_init_p2p_neighbors_ops = lambda stage: sizes  # as in torch 2.9
        gloo.for_greetings()
        messages = object.__new__(PipelineStage)._get_init_p2p_neighbors_ops()
        return [message.tensor.nbytes for message in messages]

    assert staged(body) == [[4, 4]] * 2
