"""After an epoch that was finished through `skip_first_batches`, the next silently has the same
order.

https://github.com/huggingface/accelerate/issues/4233

Only the copy that skips has counted the epoch.

Workaround: call `loader.set_epoch` at the start of each epoch.
"""

import pytest

from fixtures import loaders

BUG = pytest.mark.known_bug(
    "huggingface/accelerate#4233",
    when="accelerate>=0.31",
    match="AssertionError: assert 0 == 1",
    needs="resume",
    provided="with accelerate's `skip_first_batches`",
    upstream=("closed", "2026-12-26", "a pull request"),
    in_logs=[],
    seen_on="cpu",
)


def train(skipping):
    epochs, accelerator = loaders.epochs(), loaders.accelerator()
    loader = accelerator.prepare(loaders.numbers(shuffle=True))
    loaders.order(accelerator.skip_first_batches(loader, 1) if skipping else loader)
    epoch = epochs.index(loaders.order(loader))
    assert epoch == 1


@pytest.mark.parametrize(
    "skipping",
    [
        pytest.param(True, id="eager-resume", marks=BUG),
        pytest.param(False, id="eager"),
    ],
)
def test_the_next_epoch(torchrun, skipping):
    torchrun(train, skipping, nproc=torchrun.nproc)
