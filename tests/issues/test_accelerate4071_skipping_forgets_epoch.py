"""Resuming within a later epoch silently takes the rest of the first epoch's batches.

https://github.com/huggingface/accelerate/issues/4071

`skip_first_batches` makes a new loader, which starts at epoch 0.

Workaround: call `set_epoch` on the loader that it returns.
"""

import pytest

from fixtures import loaders

BUG = pytest.mark.known_bug(
    "huggingface/accelerate#4071",
    when="accelerate>=1.8,<1.16",
    match="AssertionError: assert 0 == 1",
    needs="resume",
    provided="with accelerate's `skip_first_batches`",
    upstream=("fixed", "2026-12-26", "a pull request"),
    in_logs=[],
    seen_on="cpu",
)


def train(wanted):
    rests, accelerator = [order[2:] for order in loaders.epochs()], loaders.accelerator()
    loader = accelerator.prepare(loaders.numbers(shuffle=True))
    loader.set_epoch(wanted)
    epoch = rests.index(loaders.order(accelerator.skip_first_batches(loader, 1)))
    assert epoch == wanted


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param(1, id="eager-resume-later", marks=BUG),
        pytest.param(0, id="eager-resume-first"),
    ],
)
def test_the_rest_of_an_epoch(torchrun, wanted):
    torchrun(train, wanted, nproc=torchrun.nproc)
