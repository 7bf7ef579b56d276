"""https://github.com/huggingface/accelerate/issues/4233

Only the copy that skips has counted the epoch.
"""

import pytest

from fixtures import loaders
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#4233",
    about="After an epoch that was finished through `skip_first_batches`, the next silently has "
    "the same order.",
    workaround="call `loader.set_epoch` at the start of each epoch.",
    needs="resume",
    provided="with accelerate's `skip_first_batches`",
    upstream=("closed", "2026-12-26", "a pull request"),
    when="accelerate>=0.31",
    match="AssertionError: epoch 1 has the order of epoch 0",
    in_logs=[],
    seen_on="cpu",
)


def train(skipping):
    epochs, accelerator = loaders.epochs(), loaders.accelerator()
    loader = accelerator.prepare(loaders.numbers(shuffle=True))
    loaders.order(accelerator.skip_first_batches(loader, 1) if skipping else loader)
    epoch = epochs.index(loaders.order(loader))
    assert epoch == 1, f"epoch 1 has the order of epoch {epoch}"


@pytest.mark.parametrize(
    "skipping",
    [
        pytest.param(True, id="eager-resume", marks=expect(BUG)),
        pytest.param(False, id="eager"),
    ],
)
def test_the_next_epoch(torchrun, skipping):
    torchrun(train, skipping, nproc=torchrun.nproc)
