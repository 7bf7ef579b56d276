"""https://github.com/huggingface/accelerate/issues/4235

The loader that skips does not know how many samples pad its last batch.
"""

import pytest

from fixtures import loaders
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#4235",
    about="After `skip_first_batches`, `gather_for_metrics` silently counts some samples twice.",
    workaround="cut the gathered result to the length of the data.",
    needs="resume",
    provided="with accelerate's `skip_first_batches` and metrics",
    upstream=("open", "2026-12-26", "a pull request"),
    when="accelerate>=0.31,<1.16",
    match="AssertionError: 12 samples were gathered of 10",
    in_logs=[],
    seen_on="cpu",
)


def train(skipping):
    accelerator = loaders.accelerator()
    loader = accelerator.prepare(loaders.numbers(10))
    loader = accelerator.skip_first_batches(loader, 0) if skipping else loader
    gathered = len(loaders.order(accelerator.gather_for_metrics(batch) for batch in loader))
    assert gathered == 10, f"{gathered} samples were gathered of 10"


@pytest.mark.parametrize(
    "skipping",
    [
        pytest.param(True, id="eager-resume", marks=expect(BUG)),
        pytest.param(False, id="eager"),
    ],
)
def test_gathering_an_epoch(torchrun, skipping):
    torchrun(train, skipping, nproc=2)
