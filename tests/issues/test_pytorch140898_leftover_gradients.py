"""https://github.com/pytorch/pytorch/issues/140898

`get_state_dict` makes the empty state to load into only where there are no gradients, such as those
of a warm-up pass. Older releases refuse.
"""

import pytest

from fixtures import batches, models, resuming
from fixtures.batches import Batch
from fixtures.gaps import assert_matches_reference, may_be_refused
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#140898",
    about="Loading a checkpoint silently restores no optimizer state if a parameter has a "
    "gradient.",
    workaround="call `zero_grad()` before loading.",
    needs="resume",
    provided="if a parameter has a gradient just then",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.5",
    mismatch={
        "kind": "resumed value",
        "tensor": r"step of layers\.0\.weight",
        "problem": "missing",
        "count": 6,
    },
    seen_on="cpu",
)


def train(zero_first, folder):
    def load(model, optimizer, folder):
        batches.loss(model, Batch.make(32, 8, 0, 0, 0, 0)).backward()
        if zero_first:
            optimizer.zero_grad()
        resuming.load(model, optimizer, folder)
        optimizer.zero_grad()

    training = Training.of(models.linears(32, 32, 32), parallel.ddp)
    return training.run_resumed(parallel.ddp(models.linears(32, 32, 32, seed=1)), folder, load)


@pytest.mark.parametrize(
    "zero_first",
    [
        pytest.param(False, id="ddp-eager", marks=expect(BUG)),
        pytest.param(True, id="ddp-eager-zeroed"),
    ],
)
def test_resuming_after_a_warm_up(torchrun, zero_first, tmp_path):
    with may_be_refused("However, the gradients are not None", not zero_first):
        assert_matches_reference(torchrun(train, zero_first, tmp_path, nproc=torchrun.nproc))
