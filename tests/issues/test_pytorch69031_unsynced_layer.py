"""https://github.com/pytorch/pytorch/issues/69031

With `find_unused_parameters`, only the last micro-batch decides which parameters were used.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#69031",
    about="DDP silently never averages the gradient of a layer that was used only under `no_sync`.",
    workaround="sync every micro-batch.",
    needs="ddp nosync",
    provided="with `find_unused_parameters`",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.1,<2.4",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.experts\.0\.weight",
        "count": 1,
    },
    seen_on="cpu",
)


def train(no_sync):
    loop = Loop(2, no_sync=no_sync, loss=wiring.routed(lambda batch: [batch.micro]))
    wrap = partial(parallel.ddp, find_unused_parameters=True)
    return Training.of(models.around(wiring.Experts()), wrap, loop=loop).run()


@pytest.mark.parametrize(
    "no_sync",
    [
        pytest.param(True, id="ddp-eager-nosync", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_accumulation(torchrun, no_sync):
    assert_matches_reference(torchrun(train, no_sync, nproc=torchrun.nproc))
