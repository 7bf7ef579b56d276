"""https://github.com/pytorch/pytorch/issues/139575

`get_state_dict` makes the empty state by stepping with a rate of 0, as a float where torchao keeps
a tensor.
"""

import pytest

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.TENSOR_RATE
SAVING = bugs.UNSAVED_STATE


def train(optimizer, folder):
    training = Training.of(models.linears(1024, 6), parallel.ddp, optimizer=optimizer)
    return training.run_resumed(parallel.ddp(models.linears(1024, 6, seed=1)), folder)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(ADAMW_8BIT, id="ddp-eager-adamw8bit", marks=expect(BUG, SAVING)),
        pytest.param(ADAMW, id="ddp-eager-adamw"),
    ],
)
def test_resuming(torchrun, optimizer, tmp_path):
    assert_matches_reference(torchrun(train, optimizer, tmp_path, nproc=torchrun.nproc))
