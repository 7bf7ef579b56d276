"""https://github.com/huggingface/accelerate/issues/3797

accelerate steps a scheduler once for each rank, and the repeats count as epochs without progress.
"""

import pytest
import torch

from fixtures import loaders, models
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3797",
    about="A prepared `ReduceLROnPlateau` silently cuts the rate while the loss is still falling.",
    workaround="leave that scheduler unprepared.",
    needs="ddp|fsdp1|fsdp2",
    provided="if accelerate prepares a `ReduceLROnPlateau`",
    upstream=("closed", "2026-12-26"),
    when="accelerate>=0.31",
    match=r"AssertionError: the rate was cut to 0\.125 while the loss fell",
    in_logs=[],
    seen_on="cpu",
)


def train(prepared):
    accelerator = loaders.accelerator()
    optimizer = accelerator.prepare(torch.optim.SGD(models.linears(32, 32).parameters(), lr=1))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scheduler = accelerator.prepare(scheduler) if prepared else scheduler
    for loss in (3, 2, 1):
        optimizer.step()
        scheduler.step(loss)
    rate = optimizer.param_groups[0]["lr"]
    assert rate == 1, f"the rate was cut to {rate} while the loss fell"


@pytest.mark.parametrize(
    "prepared",
    [
        pytest.param(True, id="eager-prepared", marks=expect(BUG)),
        pytest.param(False, id="eager"),
    ],
)
def test_a_falling_loss(torchrun, prepared):
    torchrun(train, prepared, nproc=2)
