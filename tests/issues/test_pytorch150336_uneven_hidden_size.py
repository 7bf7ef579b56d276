"""https://github.com/pytorch/pytorch/issues/150336

The column layer hands on a plain shard, and the row layer takes every rank's to be as wide as its
own.
"""

from functools import partial

import pytest
from torch import nn

from fixtures import models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#150336",
    about="TP fails between a column and a row layer if the ranks do not divide the size between "
    "them.",
    workaround="give the column layer `use_local_output=False`.",
    also=["pytorch/pytorch#141335"],
    needs="tp uneven",
    provided="if the size between two split layers is uneven",
    upstream=("open", "2026-12-31"),
    when="torch>=2.5",
    match="a and b must have same reduction dim",
    in_logs={"where": "^torch/distributed/_?tensor/", "sure": False, "hints": False},
    seen_on="cpu",
)


def train(local):
    block = wiring.Pair()
    block.first, block.second = nn.Linear(32, 33, bias=False), nn.Linear(33, 32, bias=False)
    wrap = partial(tensor_parallel.pair, use_local_output=local)
    return Training.of(models.around(block), wrap, split=Split()).run()


@pytest.mark.parametrize(
    "local",
    [
        pytest.param(True, id="tp-eager-uneven", marks=expect(BUG)),
        pytest.param(False, id="tp-eager-uneven-wrapped"),
    ],
)
def test_an_odd_width(torchrun, local):
    assert_matches_reference(torchrun(train, local, nproc=2))
