"""https://github.com/pytorch/pytorch/issues/181832

The operation replaces the view's autograd node, and with it the hook that gathers the weights.
Upstream added a warning.
"""

from functools import partial

import pytest
import torch
from torch import nn

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#181832",
    about="An in-place operation on a view that an FSDP2 module returned leaves its weights freed "
    "in backward.",
    workaround="write `x = x + y` in place of `x += y`.",
    needs="fsdp2",
    provided="if a view that a module returned is changed in place",
    upstream=("by design", "2026-12-26", "closed with a warning, and no fix"),
    when="torch>=2.3",
    match="setStorage: .* out of bounds for storage of size 0",
    in_logs={"sure": False},
    seen_on="cpu",
)


class Viewing(wiring.Pair):
    def forward(self, hidden):
        return super().forward(hidden[None]).squeeze(0)


class Residual(nn.Module):
    def __init__(self, add):
        super().__init__()
        self.block, self.add = Viewing(), add

    def forward(self, hidden):
        return self.add(self.block(hidden), hidden)


def train(in_place):
    model = models.around(Residual(torch.Tensor.add_ if in_place else torch.add))
    return Training.of(model, partial(parallel.fsdp2, units=[model.layers[1].block])).run()


@pytest.mark.parametrize(
    "in_place",
    [
        pytest.param(True, id="fsdp2-eager-inplace", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager"),
    ],
)
def test_residual(torchrun, in_place):
    assert_matches_reference(torchrun(train, in_place, nproc=torchrun.nproc))
