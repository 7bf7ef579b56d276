"""https://github.com/pytorch/pytorch/issues/185167

It averages the ranks' weighted means, though their weights have different sums.
"""

from functools import partial

import pytest
import torch
from torch.nn import functional

from fixtures import available, models, shards
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import tensor_parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#185167",
    about="A class-weighted `nll_loss` over a DTensor that is sharded by batch is silently wrong.",
    workaround="reduce by sum, and divide by the sum of the weights.",
    needs="tp",
    provided="with class weights in a loss sharded by batch",
    upstream=("open", "2026-12-26"),
    when="torch>=2.5,<2.14",
    mismatch={"step": 1, "kind": "loss", "size": (0.45, 0.46), "count": 1},
    seen_on="cpu",
)


def train(reduction):
    def loss(model, batch):
        scores, targets = model(batch.inputs).flatten(0, 1), batch.targets
        weights = torch.arange(1.0, 33.0, device=targets.device) ** 2
        divisor = weights[targets].sum() if reduction == "sum" else 1
        if shards.is_dtensor(scores):
            whole = partial(type(scores).from_local, device_mesh=scores.device_mesh)
            targets, weights = whole(targets), whole(weights)
        total = functional.nll_loss(scores, targets, weights, reduction=reduction)
        return tensor_parallel.gathered(total) / divisor

    wrap = partial(tensor_parallel.head, layout=available.need("Shard")(0))
    return Training.of(models.linears(32, 32, 32), wrap, split=Split(), loop=Loop(loss=loss)).run()


@pytest.mark.parametrize(
    "reduction",
    [
        pytest.param("mean", id="tp-eager-mean", marks=expect(BUG)),
        pytest.param("sum", id="tp-eager-sum"),
    ],
)
def test_weighted_loss(torchrun, reduction):
    assert_matches_reference(torchrun(train, reduction, nproc=2))  # a rank for each sequence
