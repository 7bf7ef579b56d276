"""https://github.com/pytorch/ao/issues/2587

Autocast changes the dtype that a float8 tensor presents, and that operator insists on one scale.
"""

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import Precision
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#2587",
    about="float8 with a scale for each row fails under autocast.",
    workaround="use bf16 parameters without autocast, or one scale for each tensor.",
    needs="ddp float8 rowwise mixed",
    upstream=("fixed", "2026-12-31", "a pull request"),
    when="torchao>=0.9,<0.13",
    match=r"aten\._to_copy\.default with axiswise scaling is not supported",
    seen_on="cpu",
)


def train(scaling):
    precision = Precision("float8", computed=torch.bfloat16, float8=scaling)
    model = models.linears(32, 32, 32)
    return Training.of(model, parallel.ddp, precision, loop=Loop(autocast=True)).run()


@pytest.mark.parametrize(
    "scaling",
    [
        pytest.param("rowwise", id="ddp-float8-rowwise-mixed-eager", marks=expect(BUG)),
        pytest.param("tensorwise", id="ddp-float8-mixed-eager"),
    ],
)
def test_forward(torchrun, scaling):
    assert_matches_reference(torchrun(train, scaling, nproc=torchrun.nproc))
