"""https://github.com/pytorch/pytorch/issues/154888

It falls back to NO_SHARD over the shard group, and forgets the group of replicas.
"""

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import ShardingStrategy

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#154888",
    about="FSDP1's HYBRID_SHARD with a shard group of one rank silently never averages gradients.",
    workaround="use DDP, or NO_SHARD over all ranks.",
    needs="fsdp1",
    provided="with HYBRID_SHARD and shard groups of one rank",
    upstream=("open", "2026-12-26"),
    when="torch>=2.1",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        # A rank has its own share of the mean, and lacks the others', which point other ways.
        "size": lambda ranks: (0.9 * (1 - 1 / ranks) ** 0.5, 1.1 * (1 - 1 / ranks) ** 0.5),
        "count": 2,
    },
    seen_on="cpu",
)


def train(replicated):
    ranks = dist.get_world_size()

    def wrap(model):
        # Every rank must make every group.
        alone, everyone = [dist.new_group([rank]) for rank in range(ranks)], dist.new_group()
        groups = (alone[dist.get_rank()], everyone)  # to shard over, and to replicate over
        strategy = ShardingStrategy.HYBRID_SHARD
        groups = groups if replicated else groups[::-1]
        return parallel.fsdp1(model, sharding_strategy=strategy, process_group=groups)

    return Training.of(models.linears(32, 32, 32), wrap, sharded=not replicated).run()


@pytest.mark.parametrize(
    "replicated",
    [
        pytest.param(True, id="fsdp1-eager-2x1", marks=expect(BUG)),
        pytest.param(False, id="fsdp1-eager-1x2"),
    ],
)
def test_hybrid_shard(torchrun, replicated):
    assert_matches_reference(torchrun(train, replicated, nproc=torchrun.nproc))
