"""https://github.com/pytorch/pytorch/issues/173608

The group's name is a hash of how many groups a rank belongs to, so the ranks wait under different
names.
"""

from functools import partial

import pytest
import torch.distributed as dist

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#173608",
    about="Making a process group with `use_local_synchronization` hangs, after one that left a "
    "rank out.",
    workaround="have every rank make every group, without that option.",
    needs="ddp|fsdp1|fsdp2|tp|pipeline",
    provided="if a group is made with `use_local_synchronization`",
    upstream=("open", "2026-12-26"),
    when="torch>=2.6,<2.14",
    match="timed out",
    # gloo connects as the group is made, and NCCL at its first collective, which is DDP's.
    where="^(_new_group_with_tag|_verify_param_shape_across_processes)$",
    in_logs={"match": "(?i)timed? ?out", "sure": False, "hints": False},
    seen_on="cpu",
)


def train(local):
    dist.new_group([0])
    group = dist.new_group(list(range(dist.get_world_size())), use_local_synchronization=local)
    return Training.of(models.linears(32, 32), partial(parallel.ddp, process_group=group)).run()


@pytest.mark.parametrize(
    "local",
    [
        pytest.param(True, id="ddp-eager-local", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_second_group(torchrun, local):
    assert_matches_reference(torchrun(train, local, nproc=torchrun.nproc, timeout=10))
