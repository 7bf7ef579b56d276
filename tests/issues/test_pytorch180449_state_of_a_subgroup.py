"""https://github.com/pytorch/pytorch/issues/180449

It does not pass the model's process group on, so FSDP1 waits for every rank of the job.
"""

from functools import partial

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from fixtures import available, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#180449",
    about="`get_optimizer_state_dict` hangs for an FSDP1 model on some of the ranks, such as a "
    "pipeline's stage.",
    workaround="call `FullyShardedDataParallel.optim_state_dict` with `group`.",
    needs="fsdp1 save",
    provided="if the model is on only some of the ranks",
    upstream=("open", "2026-12-26"),
    when="torch>=2.2,<2.13",
    match="timed out",
    where="fsdp/_optim_utils",
    in_logs={"match": "(?i)timed? ?out", "sure": False, "hints": False},
    seen_on="cpu",
)


def train(with_group):
    get_optimizer_state_dict = available.need("get_optimizer_state_dict")
    last = dist.get_world_size() - 1
    stage = int(dist.get_rank() == last)
    group = [dist.new_group(ranks) for ranks in (list(range(last)), [last])][stage]
    wrap = partial(parallel.fsdp1, process_group=group)
    training = Training.of(models.linears(32, 32), wrap, split=Split(), sharded=stage == 0)
    run = training.run()
    if stage == 0:
        if with_group:
            state = FullyShardedDataParallel.optim_state_dict(
                training.model, training.stepper, group=group
            )
        else:
            state = get_optimizer_state_dict(training.model, training.stepper)
        assert state["state"]["layers.0.weight"]["step"] == run.steps
    return run


@pytest.mark.parametrize(
    "with_group",
    [
        pytest.param(False, id="fsdp1-eager", marks=expect(BUG)),
        pytest.param(True, id="fsdp1-eager-group"),
    ],
)
def test_one_stage_saves(torchrun, with_group):
    assert_matches_reference(torchrun(train, with_group, nproc=torchrun.nproc + 1, timeout=10))
