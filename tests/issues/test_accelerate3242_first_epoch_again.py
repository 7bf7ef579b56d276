"""https://github.com/huggingface/accelerate/issues/3242

The checkpoint does not hold the loader's epoch.
"""

import pytest
import torch.distributed as dist

from fixtures import loaders
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#3242",
    about="After `load_state`, a data loader silently shuffles as it did in the first epoch.",
    workaround="call `loader.set_epoch` after loading.",
    needs="resume",
    provided="with accelerate's `load_state` and a shuffled loader",
    upstream=("open", "2026-12-26"),
    when="accelerate>=0.31",
    match="AssertionError: epoch 1 resumed in the order of epoch 0",
    in_logs=[],
    seen_on="cpu",
)


def train(told, folder):
    epochs, first = loaders.epochs(), loaders.accelerator()
    loaders.order(first.prepare(loaders.numbers(shuffle=True)))
    first.save_state(folder)
    dist.barrier()
    second = loaders.accelerator()
    loader = second.prepare(loaders.numbers(shuffle=True))
    second.load_state(folder)
    if told:
        loader.set_epoch(1)
    epoch = epochs.index(loaders.order(loader))
    assert epoch == 1, f"epoch 1 resumed in the order of epoch {epoch}"


@pytest.mark.parametrize(
    "told",
    [
        pytest.param(False, id="eager-resume", marks=expect(BUG)),
        pytest.param(True, id="eager-resume-told"),
    ],
)
def test_the_order_after_resuming(torchrun, told, tmp_path):
    torchrun(train, told, tmp_path, nproc=torchrun.nproc)
