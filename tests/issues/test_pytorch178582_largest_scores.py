"""https://github.com/pytorch/pytorch/issues/178582

Its backward scatters the gradient into plain zeros.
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
    "pytorch/pytorch#178582",
    about="Backward fails through `topk` of a DTensor.",
    workaround="apply it to a plain tensor.",
    also=["pytorch/torchtitan#2801"],
    needs="tp",
    provided="if `topk` is applied to a DTensor",
    upstream=("open", "2026-12-31", "a fix is proposed"),
    when="torch>=2.5,<2.12",
    match=r"aten\.scatter\.src:? got mixed torch.Tensor and DTensor",
    in_logs={"sure": False},
    seen_on="cpu",
)


def train(gather_first):
    def loss(model, batch):
        scores = model(batch.inputs)
        whole = tensor_parallel.gathered(scores)
        largest = (whole if gather_first else scores).topk(2).values
        penalty = tensor_parallel.gathered(largest).square().mean()
        return batches.cross_entropy(whole, batch.targets) + penalty

    wrap = partial(tensor_parallel.head, layout=available.need("Shard")(0))
    model = models.linears(32, 32, 32)
    return Training.of(model, wrap, split=Split(), loop=Loop(loss=loss)).run()


@pytest.mark.parametrize(
    "gather_first",
    [
        pytest.param(False, id="tp-eager", marks=expect(BUG)),
        pytest.param(True, id="tp-eager-gathered"),
    ],
)
def test_a_penalty_on_the_largest(torchrun, gather_first):
    assert_matches_reference(torchrun(train, gather_first, nproc=2))
