"""https://github.com/pytorch/ao/issues/2574

Only the default rate is made a tensor, and the step insists on one.
"""

import dataclasses

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#2574",
    about="torchao's optimizers cannot step if a parameter group has a learning rate of its own.",
    workaround="give the group's rate as a tensor.",
    needs="adamw8bit|adamw4bit|adamwfp8|sr",
    provided="if a parameter group has its own learning rate",
    upstream=("fixed", "2026-12-26"),
    when="torchao>=0.5,<0.13",
    match="lr was changed to a non-Tensor object",
    in_logs={"sure": False},
    seen_on="cpu",
)


def train(as_tensor):
    def groups(parameters):
        return [{"params": parameters, "lr": torch.tensor(2e-3) if as_tensor else 2e-3}]

    optimizer = dataclasses.replace(ADAMW_8BIT, groups=groups)
    return Training.of(models.linears(1024, 6), parallel.ddp, optimizer=optimizer).run()


@pytest.mark.parametrize(
    "as_tensor",
    [
        pytest.param(False, id="ddp-eager-adamw8bit-number", marks=expect(BUG)),
        pytest.param(True, id="ddp-eager-adamw8bit-tensor"),
    ],
)
def test_parameter_group(torchrun, as_tensor):
    assert_matches_reference(torchrun(train, as_tensor, nproc=torchrun.nproc))
