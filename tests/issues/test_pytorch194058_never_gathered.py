"""https://github.com/pytorch/pytorch/issues/194058

To accumulate in fp32, FSDP2 reads every gathered weight, and a unit that has never run has none.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import MIXED
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#194058",
    about="FSDP2 with mixed precision cannot accumulate gradients if one of its units has never "
    "run, such as a vision tower on text.",
    workaround="reduce after every micro-batch, or run every unit once, if only times 0.",
    also=["verl-project/verl#7475"],
    needs="fsdp2 mixed nosync",
    provided="if a unit takes no part in the forward pass",
    upstream=("closed", "2026-12-31", "a pull request"),
    when="torch>=2.7,<2.15",
    match="'FSDPParam' object has no attribute '_unsharded_param'",
    where="to_accumulated_grad_if_needed",
    seen_on="cpu",
)


def train(no_sync):
    def wrap(model):
        return parallel.fsdp2(model, MIXED, units=[*model.layers[1].experts, *model.layers])

    loop = Loop(2, no_sync=no_sync, loss=wiring.routed(lambda _: [0]))
    return Training.of(models.around(wiring.Experts()), wrap, MIXED, loop=loop).run()


@pytest.mark.parametrize(
    "no_sync",
    [
        pytest.param(True, id="fsdp2-mixed-eager-nosync", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-mixed-eager-accumulate"),
    ],
)
def test_unused_unit(torchrun, no_sync):
    assert_matches_reference(torchrun(train, no_sync, nproc=torchrun.nproc))
