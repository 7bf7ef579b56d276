"""https://github.com/pytorch/pytorch/issues/191113

`RowwiseParallel` returns a tensor whose all-reduce is pending. AOTAutograd waits for it and uses
the tensor inside, which requires no gradient. The residual path keeps backward alive.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.PENDING_INPUT.but(
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        "factor": (0.5, 0.59),
        "count": 3,
    }
)


class Residual(wiring.Pair):
    settle = False

    def forward(self, hidden):
        pending = self.second(self.first(hidden))
        return self.inner(pending.clone() if self.settle else pending) + pending


def train(backend, settle):
    def wrap(model):
        model.layers[1].settle = settle
        return wiring.compile_inner(tensor_parallel.pair(model), backend)

    return Training.of(models.around(Residual()), wrap, split=Split(), compiled=bool(backend)).run()


@pytest.mark.parametrize(
    ("backend", "settle"),
    [
        pytest.param("aot_eager", False, id="tp-compile-aot", marks=expect(BUG)),
        pytest.param("aot_eager", True, id="tp-compile-aot-settled"),
        pytest.param(None, False, id="tp-eager"),
    ],
)
def test_residual_branch(torchrun, backend, settle):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, backend, settle, nproc=nproc))
