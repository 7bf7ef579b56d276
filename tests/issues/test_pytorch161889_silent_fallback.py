"""https://github.com/pytorch/pytorch/issues/161889

The selection is made by a dispatch mode, and dynamo passes over every frame that runs under one.
"""

import pytest

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import loops, parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.EAGER_INSIDE_SELECTION


def train(selective):
    def wrap(model):
        loops.checkpoint_activations(wiring.compile_inner(model, "aot_eager"), selective)
        return parallel.ddp(model)

    loops.need_selection()
    model = models.around(wiring.Pair(lambda hidden: hidden.tanh() * 2))
    return Training.of(model, wrap, compiled=True).run()


@pytest.mark.parametrize(
    "selective",
    [
        pytest.param(
            True, id="ddp-compile-aot-selective", marks=expect(BUG, bugs.UNNUMBERED_SELECTION)
        ),
        pytest.param(False, id="ddp-compile-aot-recompute"),
    ],
)
def test_a_graph_inside_a_checkpoint(torchrun, selective):
    assert_matches_reference(torchrun(train, selective, nproc=torchrun.nproc))
