"""https://github.com/pytorch/pytorch/issues/171523

The parameter that replaces it requires a gradient, as any new one does.
"""

import pytest

from fixtures import models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#171523",
    about="`parallelize_module` silently makes a frozen weight train.",
    workaround="freeze after parallelizing.",
    needs="tp",
    provided="with frozen weights",
    upstream=("unknown", "2026-12-26", "the thread was not found"),
    when="torch>=2.5,<2.11",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.first\.weight",
        "problem": "unexpected",
        "count": 1,
    },
    seen_on="cpu",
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
