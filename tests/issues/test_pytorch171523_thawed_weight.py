"""https://github.com/pytorch/pytorch/issues/171523

The parameter that replaces it requires a gradient, as any new one does.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.THAWED_BY_TP.but(
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.first\.weight",
        "problem": "unexpected",
        "count": 1,
    },
)


def train(freeze_again):
    model = models.around(wiring.Pair())
    layer = model.layers[1].first.requires_grad_(False)
    training = Training.of(model, tensor_parallel.pair, split=Split())
    if freeze_again:
        layer.requires_grad_(False)
    return training.run()


@pytest.mark.parametrize(
    "freeze_again",
    [
        pytest.param(False, id="tp-eager", marks=expect(BUG)),
        pytest.param(True, id="tp-eager-refrozen"),
    ],
)
def test_frozen_layer(torchrun, freeze_again):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, freeze_again, nproc=nproc))
