"""FSDP2 over gloo silently sums fp32 gradients where it should average them.

https://github.com/pytorch/pytorch/issues/162338

gloo's reduce-scatter ignores the operation that it is given. Every other test has a stand-in for
it, so this one calls `fully_shard` itself.

Workaround: use NCCL, or reduce by sum and divide.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.standins import gloo
from fixtures.training import Training
from multirank.compat import streams

BUG = pytest.mark.known_bug(
    "pytorch/pytorch#162338",
    when="torch>=2.4,<2.9",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "factor": lambda ranks: (ranks - 0.005, ranks + 0.005),
        "count": 2,
    },
    device="cpu",
    seen_on="cpu",
    needs="fsdp2",
    provided="over gloo",
    upstream=("open", "2026-12-26"),
)


def on_stock_gloo(model):
    fully_shard = available.need("fully_shard")
    gloo.need_reduce_scatter()
    streams.for_fsdp2()
    return fully_shard(model, mesh=parallel.mesh())


def train(wrap):
    return Training.of(models.linears(32, 32, 32), wrap).run()


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(on_stock_gloo, id="fsdp2-eager", marks=BUG),
        pytest.param(parallel.fsdp2, id="fsdp2-eager-divided"),
        pytest.param(parallel.ddp, id="ddp-eager"),
    ],
)
def test_average(torchrun, wrap):
    assert_matches_reference(torchrun(train, wrap, nproc=torchrun.nproc))
