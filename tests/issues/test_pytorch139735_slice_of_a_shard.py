"""https://github.com/pytorch/pytorch/issues/139735

A slice along the sharded dimension is a gathered copy, and the write goes to that.
"""

import pytest
import torch
from torch import nn

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#139735",
    about="Initialising some rows of a sharded weight silently leaves it as it was.",
    workaround="fill a whole tensor, and copy `distribute_tensor` of it into the weight.",
    needs="fsdp2|tp meta",
    provided="if you initialise rows of a weight",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.5",
    match="AssertionError: 0 of 64 elements were set",
    in_logs=[],
    seen_on="cpu",
)


def train(rows):
    available.need_public("DTensor")
    training = Training.of(models.linears(32, 32, 32), parallel.fsdp2)
    weight = training.model.layers[0].weight
    with torch.no_grad():
        nn.init.zeros_(weight[:2] if rows else weight[:, :2])
    zeros = int((weight.full_tensor() == 0).sum())
    assert zeros == 64, f"{zeros} of 64 elements were set"
    return training.run()


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(True, id="fsdp2-eager-rows", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-columns"),
    ],
)
def test_zeroing_a_slice(torchrun, rows):
    assert_matches_reference(torchrun(train, rows, nproc=torchrun.nproc))
