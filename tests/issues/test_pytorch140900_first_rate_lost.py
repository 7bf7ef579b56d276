"""https://github.com/pytorch/pytorch/issues/140900

`dcp.load` fills in only the keys that the fresh optimizer already has.
"""

from functools import partial

import pytest
import torch

from fixtures import models, resuming
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#140900",
    about="Resuming drops the `initial_lr` of an optimizer, so its scheduler cannot be made again.",
    workaround="make the scheduler before loading, and save its state too.",
    needs="resume",
    provided="if you make the scheduler after loading",
    upstream=("by design", "2026-12-26"),
    when="torch>=2.3",
    match="param 'initial_lr' is not specified in param_groups",
    in_logs={"sure": False},
    seen_on="cpu",
)


def train(scheduler_first, folder):
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=100)

    def load(model, optimizer, folder):
        if scheduler_first:
            schedule(optimizer)
        resuming.load(model, optimizer, folder)
        schedule(optimizer, last_epoch=1)

    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    schedule(training.stepper)
    return training.run_resumed(parallel.fsdp2(models.linears(32, 32, 32, seed=1)), folder, load)


@pytest.mark.parametrize(
    "scheduler_first",
    [
        pytest.param(False, id="fsdp2-eager-resume-late", marks=expect(BUG)),
        pytest.param(True, id="fsdp2-eager-resume-early"),
    ],
)
def test_a_scheduler(torchrun, scheduler_first, tmp_path):
    assert_matches_reference(torchrun(train, scheduler_first, tmp_path, nproc=torchrun.nproc))
