"""https://github.com/pytorch/pytorch/issues/162338

gloo's reduce-scatter ignores the operation that it is given. Every other test has a stand-in for
it, so this one calls `fully_shard` itself.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect
from multirank.standins import streams

BUG = Bug(
    "pytorch/pytorch#162338",
    about="FSDP2 over gloo silently sums fp32 gradients where it should average them.",
    workaround="use NCCL, or reduce by sum and divide.",
    needs="fsdp2",
    provided="over gloo",
    upstream=("open", "2026-12-26"),
    when="torch>=2.4,<2.9",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "factor": lambda ranks: (ranks - 0.005, ranks + 0.005),
        "count": 2,
    },
    device="cpu",
    seen_on="cpu",
)


def on_stock_gloo(model):
    fully_shard = available.need("fully_shard")
    available.need_reduce_scatter()
    streams.for_fsdp2()
    return fully_shard(model, mesh=parallel.mesh())


def train(wrap):
    return Training.of(models.linears(32, 32, 32), wrap).run()


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(on_stock_gloo, id="fsdp2-eager", marks=expect(BUG)),
        pytest.param(parallel.fsdp2, id="fsdp2-eager-divided"),
        pytest.param(parallel.ddp, id="ddp-eager"),
    ],
)
def test_average(torchrun, wrap):
    assert_matches_reference(torchrun(train, wrap, nproc=torchrun.nproc))
