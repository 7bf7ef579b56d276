"""https://github.com/huggingface/accelerate/issues/4071

`skip_first_batches` makes a new loader, which starts at epoch 0.
"""

import pytest

from fixtures import loaders
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#4071",
    about="Resuming within a later epoch silently takes the rest of the first epoch's batches.",
    workaround="call `set_epoch` on the loader that it returns.",
    needs="resume",
    provided="with accelerate's `skip_first_batches`",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="accelerate>=1.8,<1.16",
    match="AssertionError: the rest of epoch 1 came from epoch 0",
    in_logs=[],
    seen_on="cpu",
)


def train(wanted):
    rests, accelerator = [order[2:] for order in loaders.epochs()], loaders.accelerator()
    loader = accelerator.prepare(loaders.numbers(shuffle=True))
    loader.set_epoch(wanted)
    epoch = rests.index(loaders.order(accelerator.skip_first_batches(loader, 1)))
    assert epoch == wanted, f"the rest of epoch {wanted} came from epoch {epoch}"


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param(1, id="eager-resume-later", marks=expect(BUG)),
        pytest.param(0, id="eager-resume-first"),
    ],
)
def test_the_rest_of_an_epoch(torchrun, wanted):
    torchrun(train, wanted, nproc=torchrun.nproc)
