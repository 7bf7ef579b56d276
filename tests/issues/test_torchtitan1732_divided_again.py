"""https://github.com/pytorch/torchtitan/issues/1732

Each step of the schedule divides the whole gradient by its number of micro-batches, so what
earlier steps left there is divided again.
"""

import pytest

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import expect

BUG = bugs.DIVIDED_AGAIN.but(mismatch={"step": 1, "kind": "gradient", "factor": (0.6, 0.9)})


def train(rounds):
    return pipeline.training(models.linears(32, 32, 32), rounds).run()


@pytest.mark.parametrize(
    "rounds",
    [
        pytest.param(2, id="pipeline-gpipe-eager-accumulate", marks=expect(BUG)),
        pytest.param(1, id="pipeline-gpipe-eager"),
    ],
)
def test_accumulation(torchrun, rounds):
    assert_matches_reference(torchrun(train, rounds, nproc=2))
