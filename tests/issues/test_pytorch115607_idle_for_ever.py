"""https://github.com/pytorch/pytorch/issues/115607

The graph that does nothing has no guard on the gradients being absent, and is tried first.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#115607",
    about="A compiled optimizer silently stops updating for good after one step without gradients.",
    workaround="do not call the step when there are no gradients.",
    needs="compile step",
    provided="if a step is ever taken without gradients",
    upstream=("fixed", "2026-12-31"),
    when="torch>=2.2,<2.3",
    mismatch={"step": 3, "kind": "update", "factor": (-0.001, 0.001)},
    seen_on="cpu",
)


def train(idles):
    training = Training.of(models.linears(32, 32), parallel.ddp, step_backend="eager")
    training.step()
    training.step()
    if idles:
        training._step()
    return training.run(4)


@pytest.mark.parametrize(
    "idles",
    [
        pytest.param(True, id="ddp-compile-step-dynamo-idle", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-step-dynamo"),
    ],
)
def test_no_gradients(torchrun, idles):
    assert_matches_reference(torchrun(train, idles, nproc=torchrun.nproc))
