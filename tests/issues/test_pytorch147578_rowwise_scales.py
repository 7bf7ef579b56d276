"""https://github.com/pytorch/pytorch/issues/147578

Each scale comes from `amax`, for which DTensor has no sharding strategy.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_ROWWISE
from fixtures.training import Training
from multirank.bugs.marker import expect


def train(precision):
    width = widths.for_each_rank(16)
    model = models.around(wiring.Pair(width=width), width)
    return Training.of(model, tensor_parallel.pair, precision, split=Split()).run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(
            FLOAT8_ROWWISE, id="tp-float8-rowwise-eager", marks=expect(bugs.UNSHARDED_AMAX)
        ),
        pytest.param(FLOAT8, id="tp-float8-eager"),
    ],
)
def test_scaling(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=torchrun.nproc))
