"""https://github.com/pytorch/pytorch/pull/150490

FSDP2 cuts the rows that TP has cut already, and DTensor could not say where such uneven pieces lie.
"""

import pytest

from fixtures import available, bugs, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.UNEVEN_IN_TWO_DIMENSIONS


def train(classes):
    def wrap(model):
        plan = available.need("ColwiseParallel")(output_layouts=available.need("Replicate")())
        available.need("parallelize_module")(model.layers[-1], mesh["tensor"], plan)
        return parallel.fsdp2(model, over=mesh["data"])

    available.need_public("DTensor")
    mesh = parallel.mesh(data=2, tensor=2)
    return Training.of(models.linears(32, classes), wrap, split=Split.over(mesh["data"])).run()


@pytest.mark.parametrize(
    "classes",
    [
        pytest.param(31, id="fsdp2-tp-eager-uneven", marks=expect(BUG)),
        pytest.param(32, id="fsdp2-tp-eager-even"),
    ],
)
def test_an_odd_vocabulary(torchrun, classes):
    assert_matches_reference(torchrun(train, classes, nproc=4))
