"""https://github.com/pytorch/pytorch/issues/176076

Each group pads the short shard into a buffer of its own, and the optimizer updates only one.
Upstream's fix is to refuse the layout.
"""

import pytest

from fixtures import available, models, widths
from fixtures.gaps import assert_matches_reference, may_be_refused
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#176076",
    about="A weight that is tied across two FSDP2 groups silently goes stale on the rank with "
    "fewer rows.",
    workaround="put both modules in one group.",
    needs="fsdp2 tied uneven",
    provided="if the weight is in two FSDP groups",
    upstream=("closed", "2026-12-26", "a pull request makes FSDP2 refuse the layout"),
    when="torch>=2.6,<2.12",
    mismatch={"step": 2, "kind": "loss"},
    seen_on="cpu",
)


def train(apart):
    available.need_public("fully_shard")

    def wrap(model):
        fully_shard, mesh = parallel.need_fully_shard(), parallel.mesh()
        if apart:
            for layer in model.layers:
                fully_shard(layer, mesh=mesh)
            model.layers[1].weight = model.layers[0].weight
        return fully_shard(model, mesh=mesh)

    rows = widths.for_each_rank(16) + 1
    model = models.linears(rows, rows, rows)
    model.layers[1].weight = model.layers[0].weight
    return Training.of(model, wrap).run()


@pytest.mark.parametrize(
    "apart",
    [
        pytest.param(True, id="fsdp2-eager-apart", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-together"),
    ],
)
def test_uneven_rows(torchrun, apart):
    with may_be_refused("already managed by another FSDP group", apart):
        assert_matches_reference(torchrun(train, apart, nproc=torchrun.nproc))
