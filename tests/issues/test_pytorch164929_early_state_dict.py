"""https://github.com/pytorch/pytorch/issues/164929

`get_optimizer_state_dict` makes the state by stepping with a rate of 0, so Adam's first real step
gets the bias correction of the second.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#164929",
    about="Asking for the optimizer's state before its first step silently changes that step.",
    workaround="ask only after the first step.",
    needs="save",
    provided="before the first step",
    upstream=("open", "2026-12-26"),
    when="torch>=2.2",
    mismatch={"step": 1, "kind": "update", "factor": (0.7, 0.79), "count": 2},
    seen_on="cpu",
)


def train(steps_before):
    get_optimizer_state_dict = available.need("get_optimizer_state_dict")
    training = Training.of(models.linears(32, 32, 32), parallel.ddp)
    for _ in range(steps_before):
        training.step()
    get_optimizer_state_dict(training.model, training.stepper)
    return training.run()


@pytest.mark.parametrize(
    "steps_before",
    [
        pytest.param(0, id="ddp-eager-before", marks=expect(BUG)),
        pytest.param(1, id="ddp-eager-after"),
    ],
)
def test_reading_the_state(torchrun, steps_before):
    assert_matches_reference(torchrun(train, steps_before, nproc=torchrun.nproc))
