"""https://github.com/pytorch/pytorch/issues/162692

It averages the ranks' means, though one rank has more columns than the other.
"""

from functools import partial

import pytest

from fixtures import available, batches, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import tensor_parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#162692",
    about="The mean of a DTensor is silently wrong if its shards differ in size.",
    workaround="divide the sum by the number of elements.",
    needs="tp uneven",
    provided="if the loss takes a mean over shards",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.5,<2.10",
    mismatch={"step": 1, "kind": "loss", "size": (0.0034, 0.0036), "count": 1},
    seen_on="cpu",
)


def loss(model, batch):
    scores = model(batch.inputs)
    penalty = tensor_parallel.gathered(scores.square().mean())
    return batches.cross_entropy(tensor_parallel.gathered(scores), batch.targets) + 100 * penalty


def train(classes):
    wrap = partial(tensor_parallel.head, layout=available.need("Shard")(2))
    model = models.linears(32, 32, classes)
    return Training.of(model, wrap, split=Split(), loop=Loop(loss=loss)).run()


@pytest.mark.parametrize(
    "classes",
    [
        pytest.param(3, id="tp-eager-uneven", marks=expect(BUG)),
        pytest.param(4, id="tp-eager-even"),
    ],
)
def test_a_penalty_on_the_logits(torchrun, classes):
    assert_matches_reference(torchrun(train, classes, nproc=2))
