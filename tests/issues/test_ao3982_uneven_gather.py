"""https://github.com/pytorch/ao/issues/3982

torchao does not pad the short shard. NCCL fails later, in `setStorage`; gloo aborts a rank at the
message of the wrong size. A shard that is empty has no largest value to take a scale from.
"""

import pytest

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import expect

SHORT = [bugs.UNPADDED_GATHER, bugs.REFUSED_GATHER]


def train(precision):
    return Training.of(models.linears(32, 32), parallel.fsdp2, precision).run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-float8-gather-eager", marks=expect(*SHORT)),
        pytest.param(FLOAT8, id="fsdp2-float8-eager"),
    ],
)
def test_three_ranks(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=3))
