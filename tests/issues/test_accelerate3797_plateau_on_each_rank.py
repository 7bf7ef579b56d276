"""A prepared `ReduceLROnPlateau` silently cuts the rate while the loss is still falling.

https://github.com/huggingface/accelerate/issues/3797

accelerate steps a scheduler once for each rank, and the repeats count as epochs without progress.

Workaround: leave that scheduler unprepared.
"""

import pytest
import torch

from fixtures import loaders, models

BUG = pytest.mark.known_bug(
    "huggingface/accelerate#3797",
    when="accelerate>=0.31",
    match=r"AssertionError: assert 0\.125 == 1",
    needs="ddp|fsdp1|fsdp2",
    provided="if accelerate prepares a `ReduceLROnPlateau`",
    upstream=("closed", "2026-12-26"),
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
    assert rate == 1


@pytest.mark.parametrize(
    "prepared",
    [
        pytest.param(True, id="eager-prepared", marks=BUG),
        pytest.param(False, id="eager"),
    ],
)
def test_a_falling_loss(torchrun, prepared):
    torchrun(train, prepared, nproc=2)
