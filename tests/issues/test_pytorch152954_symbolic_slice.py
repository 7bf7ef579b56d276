"""https://github.com/pytorch/pytorch/issues/152954

The recompile makes the slice's end a symbol, and DTensor's rule insists on an int.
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

BUG = bugs.SYMBOLIC_SLICE
# Older releases trip over the symbol sooner.
EARLIER = BUG.but(
    when="torch>=2.5,<2.6", match="(?s)getitem.*unhashable type: non-nested SymInt", where=None
)


class TwoLengths(wiring.Pair):
    def forward(self, hidden):
        with torch.no_grad():
            sums = [self.inner(self.first(part)) for part in (hidden, hidden[:, :24].contiguous())]
        return self.second(self.first(hidden) + sums[0] + sums[1])


def first_half(hidden):
    return hidden[:, : hidden.shape[1] // 2].sum(1, keepdim=True)


def train(dynamic):
    def wrap(model):
        model.layers[1].inner = torch.compile(first_half, backend="eager", dynamic=dynamic)
        return tensor_parallel.pair(model, use_local_output=False)

    return Training.of(
        models.around(TwoLengths(first_half)), wrap, split=Split(), compiled=True
    ).run()


@pytest.mark.parametrize(
    "dynamic",
    [
        pytest.param(None, id="tp-compile-dynamo", marks=expect(BUG, EARLIER)),
        pytest.param(False, id="tp-compile-dynamo-static"),
    ],
)
def test_two_lengths(torchrun, dynamic):
    nproc = widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, dynamic, nproc=nproc))
