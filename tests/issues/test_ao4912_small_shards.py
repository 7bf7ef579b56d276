"""https://github.com/pytorch/ao/issues/4912

Its threshold of 4,096 elements is applied to a rank's shard, and not to the parameter.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#4912",
    about="AdamW8bit silently keeps fp32 state for small shards, so results depend on the job's "
    "size.",
    needs="fsdp2 adamw8bit|adamw4bit|adamwfp8",
    provided="on shards of under 4,096 elements",
    upstream=(
        "by design",
        "2026-12-26",
        "the thread is open, but torchao sets this limit on purpose",
    ),
    when="torchao>=0.7",
    match="the state of a parameter of 6144 elements is not quantized",
    in_logs=[],
    seen_on="cpu",
)


def train(wrap):
    training = Training.of(models.linears(1024, 6), wrap, optimizer=ADAMW_8BIT)
    run = training.run()
    (moment,) = (state["exp_avg"] for state in training.stepper.state.values())
    is_quantized = hasattr(getattr(moment, "_local_tensor", moment), "codes")
    assert is_quantized, f"the state of a parameter of {moment.numel()} elements is not quantized"
    return run


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(parallel.fsdp2, id="fsdp2-eager-adamw8bit", marks=expect(BUG)),
        pytest.param(parallel.ddp, id="ddp-eager-adamw8bit"),
    ],
)
def test_state_precision(torchrun, wrap):
    assert_matches_reference(torchrun(train, wrap, nproc=torchrun.nproc))
