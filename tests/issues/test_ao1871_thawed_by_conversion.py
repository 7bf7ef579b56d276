"""https://github.com/pytorch/ao/issues/1871

The weight is wrapped in a new parameter, which requires a gradient as any new one does.
"""

import pytest

from fixtures import models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#1871",
    about="Converting a model for FSDP2's float8 all-gather silently makes a frozen weight train.",
    workaround="freeze after converting.",
    needs="fsdp2 float8 gather",
    provided="with frozen weights",
    upstream=("fixed", "2026-12-26"),
    when="torchao>=0.4,<0.10",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.weight",
        "problem": "unexpected",
        "count": 1,
    },
    seen_on="cpu",
)


def train(precision):
    rows = widths.for_each_rank(16)
    model = models.linears(32, rows, rows)
    model.layers[1].requires_grad_(False)
    training = Training.of(model, parallel.fsdp2, precision)
    training.reference.set_trainable("layers.1", False)  # it was converted too
    return training.run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-float8-gather-eager", marks=expect(BUG)),
        pytest.param(FLOAT8, id="fsdp2-float8-eager"),
    ],
)
def test_frozen_layer(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=torchrun.nproc))
