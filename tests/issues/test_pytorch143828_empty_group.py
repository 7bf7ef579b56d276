"""https://github.com/pytorch/pytorch/issues/143828

`set_state_dict` matches groups by their parameters, so the empty one loses its settings. Upstream's
fix holds only where that group is the last.
"""

import dataclasses

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#143828",
    about="After a checkpoint is loaded, an optimizer with an empty parameter group cannot step.",
    workaround="leave empty groups out.",
    needs="resume",
    provided="with an empty parameter group",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.2",
    match="KeyError: 'betas'",
    in_logs={"where": "torch/optim", "sure": False},
    seen_on="cpu",
)


def train(empty_groups, folder):
    def groups(parameters):
        return [*({"params": []} for _ in range(empty_groups)), {"params": parameters}]

    optimizer = dataclasses.replace(ADAMW, groups=groups)
    training = Training.of(models.linears(32, 32, 32), parallel.ddp, optimizer=optimizer)
    return training.run_resumed(parallel.ddp(models.linears(32, 32, 32, seed=1)), folder)


@pytest.mark.parametrize(
    "empty_groups",
    [
        pytest.param(1, id="ddp-eager-empty", marks=expect(BUG)),
        pytest.param(0, id="ddp-eager"),
    ],
)
def test_resuming(torchrun, empty_groups, tmp_path):
    assert_matches_reference(torchrun(train, empty_groups, tmp_path, nproc=torchrun.nproc))
