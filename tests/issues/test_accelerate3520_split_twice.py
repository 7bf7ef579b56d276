"""https://github.com/huggingface/accelerate/issues/3520

Its share is split among the ranks again, so on two ranks half the samples are never seen.
"""

import pytest
import torch

from fixtures import loaders
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3520",
    about="A loader that has a `DistributedSampler` silently loses data when accelerate prepares "
    "it.",
    workaround="leave the sampler out, or do not prepare that loader.",
    needs="ddp|fsdp1|fsdp2",
    provided="if accelerate prepares a loader with a `DistributedSampler`",
    upstream=("open", "2026-12-26"),
    when="accelerate>=0.31",
    match="AssertionError: the ranks saw 8 of 16 samples",
    in_logs=[],
    seen_on="cpu",
)


def train(sampled):
    accelerator = loaders.accelerator()
    sampler = torch.utils.data.DistributedSampler(range(16), shuffle=False) if sampled else None
    loader = accelerator.prepare(loaders.numbers(16, sampler=sampler))
    seen = len(set(loaders.order(accelerator.gather(batch) for batch in loader)))
    assert seen == 16, f"the ranks saw {seen} of 16 samples"


@pytest.mark.parametrize(
    "sampled",
    [
        pytest.param(True, id="eager-sampler", marks=expect(BUG)),
        pytest.param(False, id="eager"),
    ],
)
def test_an_epoch(torchrun, sampled):
    torchrun(train, sampled, nproc=2)
