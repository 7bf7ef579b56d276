"""https://github.com/pytorch/pytorch/issues/190746

Its backward is the identity there, as that of `nll_loss` is meant to do the work of both.
"""

from functools import partial

import pytest
from torch.nn import functional

from fixtures import available, batches, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import tensor_parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#190746",
    about="Inside `loss_parallel`, a `log_softmax` that `nll_loss` does not consume silently gets "
    "a wrong gradient.",
    workaround="use `cross_entropy` there, and any other loss outside the context.",
    needs="tp",
    provided="with a loss of your own inside `loss_parallel`",
    upstream=("open", "2026-12-26", "a fix is proposed"),
    when="torch>=2.5",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        "size": (0, 1),
        "count": 2,
    },
    seen_on="cpu",
)


def own_loss(model, batch):
    chances = functional.log_softmax(model(batch.inputs).flatten(0, 1), dim=1)
    return -tensor_parallel.gathered(chances).gather(1, batch.targets[:, None]).mean()


def train(loss):
    context, by_class = available.need("loss_parallel"), available.need("Shard")(2)
    wrap = partial(tensor_parallel.head, layout=by_class)
    with context():
        return Training.of(
            models.linears(32, 32, 32), wrap, split=Split(), loop=Loop(loss=loss)
        ).run()


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(own_loss, id="tp-eager-own", marks=expect(BUG)),
        pytest.param(batches.loss, id="tp-eager-stock"),
    ],
)
def test_sharded_logits(torchrun, loss):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, loss, nproc=nproc))
