"""https://github.com/pytorch/pytorch/issues/196996

Accumulated gradients are in fp32, and the new one in bf16.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import MIXED
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#196996",
    about="FSDP2 with mixed precision fails if a layer is first used in the last micro-batch.",
    workaround="use every layer in the first micro-batch, if only times 0.",
    needs="fsdp2 mixed nosync",
    provided="if a layer is first used in the last micro-batch",
    upstream=("open", "2026-12-26"),
    when="torch>=2.4,<2.15",
    match="FSDP reduce-scatter expects uniform gradient dtype",
    in_logs={"sure": False},
    seen_on="cpu",
)


def train(run_all):
    loss = wiring.routed(lambda batch: range(batch.micro + 1), run_all)
    model, wrap = models.around(wiring.Experts()), partial(parallel.fsdp2, precision=MIXED)
    return Training.of(model, wrap, MIXED, loop=Loop(2, no_sync=True, loss=loss)).run()


@pytest.mark.parametrize(
    "run_all",
    [
        pytest.param(False, id="fsdp2-mixed-eager", marks=expect(BUG)),
        pytest.param(True, id="fsdp2-mixed-eager-all"),
    ],
)
def test_accumulation(torchrun, run_all):
    assert_matches_reference(torchrun(train, run_all, nproc=torchrun.nproc))
