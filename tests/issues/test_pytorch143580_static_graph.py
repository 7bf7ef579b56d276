"""https://github.com/pytorch/pytorch/issues/143580

The first backward of a static graph reduces every bucket, though `no_sync` has prepared none.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#143580",
    about="DDP with `static_graph` fails an internal assertion if its first backward is under "
    "`no_sync`.",
    workaround="sync the first micro-batch, or turn `static_graph` off.",
    also=["huggingface/accelerate#3679"],
    needs="ddp nosync",
    provided="with `static_graph`",
    upstream=("open", "2026-12-26", "a fix is proposed"),
    when="torch>=2.1",
    match="expect_autograd_hooks_ INTERNAL ASSERT FAILED",
    seen_on="cpu",
)


def train(static_graph, no_sync):
    wrap = partial(parallel.ddp, static_graph=static_graph)
    return Training.of(models.linears(32, 32, 32), wrap, loop=Loop(2, no_sync=no_sync)).run()


@pytest.mark.parametrize(
    ("static_graph", "no_sync"),
    [
        pytest.param(True, True, id="ddp-eager-static-nosync", marks=expect(BUG)),
        pytest.param(True, False, id="ddp-eager-static"),
        pytest.param(False, True, id="ddp-eager-nosync"),
    ],
)
def test_accumulation(torchrun, static_graph, no_sync):
    assert_matches_reference(torchrun(train, static_graph, no_sync, nproc=torchrun.nproc))
