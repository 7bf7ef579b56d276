"""https://github.com/meta-pytorch/torchtune/issues/2420

Their gradients are plain tensors among DTensors.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.CLIPPING_PLAIN_AND_SHARDED


def train(others_train):
    model = models.around(wiring.Pair())
    for layer in model.layers[::2]:
        layer.requires_grad_(others_train)
    return Training.of(model, tensor_parallel.pair, split=Split(), loop=Loop(max_norm=0.01)).run()


@pytest.mark.parametrize(
    "others_train",
    [
        pytest.param(True, id="tp-eager", marks=expect(BUG)),
        pytest.param(False, id="tp-eager-frozen"),
    ],
)
def test_clipping(torchrun, others_train):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, others_train, nproc=nproc))
