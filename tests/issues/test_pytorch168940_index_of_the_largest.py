"""https://github.com/pytorch/pytorch/issues/168940

Each rank finds an index in its own columns, and those are reduced as if they were the values.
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
    "pytorch/pytorch#168940",
    about="`max` over a sharded dimension of a DTensor silently returns wrong indices.",
    workaround="gather the tensor first.",
    needs="tp",
    provided="if the indices of `max` or `min` over shards are used",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.5,<2.11",
    mismatch={"step": 1, "kind": "loss", "size": (0.05, 0.06), "count": 1},
    seen_on="cpu",
)


def train(gather_first):
    def loss(model, batch):
        scores = model(batch.inputs)
        whole = tensor_parallel.gathered(scores)
        guesses = (whole if gather_first else scores).detach().max(2).indices
        return batches.cross_entropy(whole, tensor_parallel.gathered(guesses))

    wrap = partial(tensor_parallel.head, layout=available.need("Shard")(2))
    return Training.of(models.linears(32, 32, 32), wrap, split=Split(), loop=Loop(loss=loss)).run()


@pytest.mark.parametrize(
    "gather_first",
    [
        pytest.param(False, id="tp-eager", marks=expect(BUG)),
        pytest.param(True, id="tp-eager-gathered"),
    ],
)
def test_own_guesses_as_labels(torchrun, gather_first):
    assert_matches_reference(torchrun(train, gather_first, nproc=2))
