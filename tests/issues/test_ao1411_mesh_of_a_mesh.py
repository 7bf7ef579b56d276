"""https://github.com/pytorch/ao/issues/1411

FSDP2 slices the shard dimension out again for torchao, and a slice of a slice is refused.
"""

import pytest
import torch.distributed as dist

from fixtures import bugs, models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#1411",
    about="FSDP2's float8 all-gather fails on two dimensions that were sliced from a larger mesh.",
    workaround="make a mesh of just those two dimensions.",
    also=["pytorch/pytorch#143194"],
    needs="hsdp float8 gather",
    provided="on a mesh sliced from a larger one",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.6,<2.7",
    match="Cannot create a submesh from a submesh",
    in_logs={"where": "^torchao/float8/"},
    seen_on="cpu",
)
EARLIER = bugs.SCALE_OVER_REPLICAS


def train(precision):
    def wrap(model):
        whole = parallel.mesh(replicate=1, shard=dist.get_world_size(), tensor=1)
        return parallel.fsdp2(model, over=whole["replicate", "shard"])

    return Training.of(models.linears(32, widths.for_each_rank(16)), wrap, precision).run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(
            FLOAT8_GATHER, id="fsdp2-hsdp-float8-gather-eager", marks=expect(BUG, EARLIER)
        ),
        pytest.param(FLOAT8, id="fsdp2-hsdp-float8-eager"),
    ],
)
def test_sliced_mesh(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=torchrun.nproc))
