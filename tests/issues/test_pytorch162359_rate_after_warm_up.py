"""https://github.com/pytorch/pytorch/issues/162359

`SequentialLR` makes the rate and the initial rate one tensor, which the warm-up then scales in
place. torchao's optimizers always keep their rate in a tensor.
"""

import pytest
from torch.optim import lr_scheduler

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#162359",
    about="After a warm-up in `SequentialLR`, a learning rate that is a tensor silently falls back "
    "to where the warm-up began.",
    workaround="write the whole schedule as one `LambdaLR`.",
    needs="adamw8bit|adamw4bit|adamwfp8|sr",
    provided="with `SequentialLR`",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.5,<2.10",
    mismatch={"step": 1, "kind": "low-bit update", "factor": (0.24, 0.26)},
    seen_on="cpu",
)


def train(optimizer):
    training = Training.of(models.linears(1024, 6), parallel.ddp, optimizer=optimizer)
    warm_up = lr_scheduler.LinearLR(training.stepper, start_factor=0.25, total_iters=1)
    decay = lr_scheduler.CosineAnnealingLR(training.stepper, T_max=100)
    schedule = lr_scheduler.SequentialLR(training.stepper, [warm_up, decay], milestones=[1])
    training.stepper.step()  # without gradients
    schedule.step()  # to the peak, which is the rate of the reference
    return training.run()


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(ADAMW_8BIT, id="ddp-eager-adamw8bit", marks=expect(BUG)),
        pytest.param(ADAMW, id="ddp-eager-adamw"),
    ],
)
def test_schedule(torchrun, optimizer):
    assert_matches_reference(torchrun(train, optimizer, nproc=torchrun.nproc))
