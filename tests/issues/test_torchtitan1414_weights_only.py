"""https://github.com/pytorch/torchtitan/issues/1414

It holds torchao's wrapper round each weight, which `torch.load(weights_only=True)` has not been
told to trust.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.WEIGHTS_ONLY_LOAD


def train(precision, folder):
    rows = widths.for_each_rank(16)
    training = Training.of(models.linears(32, rows), parallel.fsdp2, precision)
    fresh = parallel.fsdp2(precision.apply(models.linears(32, rows, seed=1)))
    return training.run_resumed(fresh, folder)


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-float8-gather-eager", marks=expect(BUG)),
        pytest.param(FLOAT8, id="fsdp2-float8-eager"),
    ],
)
def test_resuming(torchrun, precision, tmp_path):
    assert_matches_reference(torchrun(train, precision, tmp_path, nproc=torchrun.nproc))
