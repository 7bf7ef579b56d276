"""https://github.com/pytorch/ao/issues/1086

torchao is given the whole mesh to reduce a weight's largest value over, and asks it for its one
group.
"""

from functools import partial

import pytest
import torch.distributed as dist

from fixtures import bugs, models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import FLOAT8, FLOAT8_GATHER
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.SCALE_OVER_REPLICAS


def train(precision):
    wrap = partial(parallel.fsdp2, over=parallel.mesh(replicate=1, shard=dist.get_world_size()))
    return Training.of(models.linears(32, widths.for_each_rank(16)), wrap, precision).run()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(FLOAT8_GATHER, id="fsdp2-hsdp-float8-gather-eager", marks=expect(BUG)),
        pytest.param(FLOAT8, id="fsdp2-hsdp-float8-eager"),
    ],
)
def test_mesh_of_two_dimensions(torchrun, precision):
    assert_matches_reference(torchrun(train, precision, nproc=torchrun.nproc))
