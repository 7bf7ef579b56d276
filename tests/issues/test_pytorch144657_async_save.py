"""https://github.com/pytorch/pytorch/issues/144657

Staging moves tensors to the CPU, and so copies none that is there already. The writer is held back
here, so that training always wins the race.
"""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#144657",
    about="`async_save` silently writes the weights of a later step, if they are on the CPU.",
    workaround="wait for the save before the next step.",
    needs="save",
    provided="with `async_save` of weights on the CPU",
    upstream=("fixed", "2026-12-26"),
    when="torch>=2.3,<2.7",
    match="the checkpoint of step 1 holds the weights of step 3",
    device="cpu",
    in_logs=[],
    seen_on="cpu",
)


class SlowWriter(dcp.FileSystemWriter):
    may_write = threading.Event()

    def write_data(self, plan, planner):
        self.may_write.wait()
        return super().write_data(plan, planner)


def train(wait, folder):
    async_save, group = available.need("async_save"), dist.new_group(backend="gloo")
    training = Training.of(models.linears(32, 32, 32), parallel.ddp)
    training.step()
    weight = training.model.module.layers[0].weight.detach()
    saved, loaded = weight.clone(), torch.empty_like(weight)
    saving = async_save({"weight": weight}, storage_writer=SlowWriter(folder), process_group=group)
    if wait:
        SlowWriter.may_write.set()
        saving.result()
    run = training.run()
    SlowWriter.may_write.set()
    saving.result()
    dcp.load({"weight": loaded}, checkpoint_id=folder)
    assert not torch.equal(loaded, weight), "the checkpoint of step 1 holds the weights of step 3"
    assert torch.equal(loaded, saved)
    return run


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(False, id="ddp-eager", marks=expect(BUG)),
        pytest.param(True, id="ddp-eager-waited"),
    ],
)
def test_training_while_saving(torchrun, wait, tmp_path):
    assert_matches_reference(torchrun(train, wait, tmp_path, nproc=torchrun.nproc))
