"""https://github.com/pytorch/pytorch/issues/159709

The result's first stride is a product of two symbols. The graph must return it, and the tracer
never saw it computed.
"""

import pytest
import torch

from fixtures import bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.UNTRACKED_STRIDE
# Older releases trip over the symbols sooner.
EARLIER = BUG.but(
    when="torch>=2.5,<2.6",
    match="unhashable type: non-nested SymInt",
    where="_dtensor_spec",
    in_logs={"sure": False},
)


class Summed(wiring.Pair):
    def forward(self, hidden):
        hidden = self.first(hidden)
        return self.second(self.inner(hidden, hidden.tanh()))


def train(dynamic):
    def wrap(model):
        model.layers[1].inner = torch.compile(torch.add, backend="aot_eager", dynamic=dynamic)
        return tensor_parallel.pair(model, use_local_output=False)

    return Training.of(models.around(Summed(torch.add)), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "dynamic",
    [
        pytest.param(True, id="tp-compile-aot", marks=expect(BUG, EARLIER)),
        pytest.param(False, id="tp-compile-aot-static"),
    ],
)
def test_a_residual_sum(torchrun, dynamic):
    assert_matches_reference(torchrun(train, dynamic, nproc=widths.dividing(32, torchrun.nproc)))
