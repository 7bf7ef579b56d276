"""https://github.com/pytorch/pytorch/issues/117510

The block's result needs no gradient, so backward never gathers it, yet frees it for that input.
"""

from functools import partial

import pytest
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#117510",
    about="FSDP1 fails on a frozen block with an input that requires a gradient and is not used.",
    workaround="detach the unused input.",
    needs="fsdp1",
    provided="if a frozen block leaves an input unused",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.1,<2.3",
    match="Expects storage to be allocated",
    in_logs={"sure": False},
    seen_on="cpu",
)


class Ignoring(wiring.Pair):
    def forward(self, hidden, ignored):
        return super().forward(hidden)


class Outer(nn.Module):
    def __init__(self, detach):
        super().__init__()
        self.block, self.detach = Ignoring().requires_grad_(False), detach

    def forward(self, hidden):
        return hidden + self.block(hidden.detach(), hidden.detach() if self.detach else hidden)


def train(detach):
    wrap = partial(parallel.fsdp1, auto_wrap_policy=ModuleWrapPolicy({Ignoring}))
    return Training.of(models.around(Outer(detach)), wrap).run()


@pytest.mark.parametrize(
    "detach",
    [
        pytest.param(False, id="fsdp1-eager", marks=expect(BUG)),
        pytest.param(True, id="fsdp1-eager-detached"),
    ],
)
def test_frozen_block(torchrun, detach):
    assert_matches_reference(torchrun(train, detach, nproc=torchrun.nproc))
