"""https://github.com/pytorch/pytorch/issues/186998

It notes the dtype to cast gradients back to only once, and only from parameters that train.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import MIXED
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#186998",
    about="FSDP2 with mixed precision fails on a group that was frozen during the first forward.",
    workaround="run one forward before freezing.",
    needs="fsdp2 mixed",
    provided="if a frozen group is thawed later",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.8,<2.14",
    match="attempting to assign a gradient with dtype 'c10::BFloat16'",
    in_logs={"where": "/_fsdp_collectives"},
    seen_on="cpu",
)


def train(frozen_in_step):
    wrap = partial(parallel.fsdp2, precision=MIXED)
    training = Training.of(models.linears(32, 32, 32), wrap, MIXED)
    for step in (1, 2, 3):
        training.model.layers[0].requires_grad_(step != frozen_in_step)
        training.reference.set_trainable("layers.0", step != frozen_in_step)
        training.step()
    return training.run()


@pytest.mark.parametrize(
    "frozen_in_step",
    [
        pytest.param(1, id="fsdp2-mixed-eager-first", marks=expect(BUG)),
        pytest.param(2, id="fsdp2-mixed-eager-second"),
    ],
)
def test_freezing_for_a_step(torchrun, frozen_in_step):
    assert_matches_reference(torchrun(train, frozen_in_step, nproc=torchrun.nproc))
