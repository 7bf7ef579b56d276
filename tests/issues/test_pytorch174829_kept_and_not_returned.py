"""https://github.com/pytorch/pytorch/issues/174829

Only a block's results get the hook that gathers its weights again.
"""

import pytest

from fixtures import batches, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#174829",
    about="Under FSDP2, backward reads freed weights if the loss uses a tensor that a block keeps "
    "and does not return.",
    workaround="return that tensor too.",
    also=["pytorch/pytorch#173709"],
    needs="fsdp2",
    provided="with a loss on a tensor that a block keeps",
    upstream=("closed", "2026-12-26", "a pull request"),
    when="torch>=2.3",
    match="storage of size 0|data is not allocated yet",
    in_logs={"sure": False},
    seen_on="cpu",
)


class Keeping(wiring.Pair):
    def forward(self, hidden):
        self.kept = self.first(hidden)
        return self.second(self.kept)


def train(whole):
    def loss(model, batch):
        of_result = batches.loss(model, batch)
        return model.layers[1].kept.square().mean() + (of_result if whole else 0)

    return Training.of(models.around(Keeping()), parallel.fsdp2, loop=Loop(loss=loss)).run()


@pytest.mark.parametrize(
    "whole",
    [
        pytest.param(False, id="fsdp2-eager-kept", marks=expect(BUG)),
        pytest.param(True, id="fsdp2-eager-both"),
    ],
)
def test_a_loss_from_inside(torchrun, whole):
    assert_matches_reference(torchrun(train, whole, nproc=torchrun.nproc))
