"""https://github.com/meta-pytorch/torchtune/issues/1978

torchao builds the state's DTensor from the local shard alone, which then guesses a shape that the
weight does not have.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "meta-pytorch/torchtune#1978",
    about="AdamW8bit fails under FSDP2 on a weight whose rows the ranks do not divide.",
    workaround="use a number of ranks that divides the rows.",
    needs="fsdp2 adamw8bit|adamw4bit|adamwfp8 uneven",
    upstream=("fixed", "2026-12-26"),
    when="torchao>=0.5,<0.7",
    match="(?s)lerp.*Attempting to broadcast a dimension of length 12[68] at",
    in_logs={"match": "(?s)lerp.*Attempting to broadcast a dimension", "where": "torchao/.*optim"},
    seen_on="cpu",
)


def train(rows):
    # The oldest torchao quantizes a state only if it is made of blocks of 2,048.
    return Training.of(models.linears(2048, rows), parallel.fsdp2, optimizer=ADAMW_8BIT).run()


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(127, id="fsdp2-eager-adamw8bit-uneven", marks=expect(BUG)),
        pytest.param(128, id="fsdp2-eager-adamw8bit-even"),
    ],
)
def test_quantized_state(torchrun, rows):
    assert_matches_reference(torchrun(train, rows, nproc=2))  # the signature has the shards' sizes
