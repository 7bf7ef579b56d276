"""After `load_state`, a data loader silently shuffles as it did in the first epoch.

https://github.com/huggingface/accelerate/issues/3242

The checkpoint does not hold the loader's epoch.

Workaround: call `loader.set_epoch` after loading.
"""

import pytest
import torch.distributed as dist

from fixtures import loaders

BUG = pytest.mark.known_bug(
    "huggingface/accelerate#3242",
    when="accelerate>=0.31",
    match="AssertionError: assert 0 == 1",
    needs="resume",
    provided="with accelerate's `load_state` and a shuffled loader",
    upstream=("open", "2026-12-26"),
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
    assert epoch == 1


@pytest.mark.parametrize(
    "told",
    [
        pytest.param(False, id="eager-resume", marks=BUG),
        pytest.param(True, id="eager-resume-told"),
    ],
)
def test_the_order_after_resuming(torchrun, told, tmp_path):
    torchrun(train, told, tmp_path, nproc=torchrun.nproc)
