"""https://github.com/huggingface/transformers/issues/14179

DDP broadcasts the buffers before each forward, in place, and the first forward has saved
`position_ids` for backward.
"""

from functools import partial

import pytest

from fixtures import batches, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#14179",
    about="Two forwards of BERT under DDP fail in the backward that follows them.",
    workaround="pass `broadcast_buffers=False` to DDP.",
    also=["pytorch/pytorch#22095"],
    needs="ddp",
    provided="with two forwards of a model with buffers before one backward",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.1,<2.12",
    match=r"modified by an inplace operation: \[torch\.(cuda\.)?LongTensor",
    in_logs={"sure": False},
    seen_on="cpu",
)


def train(broadcast_buffers):
    wrap = partial(parallel.ddp, broadcast_buffers=broadcast_buffers)
    return Training.of(models.bert(), wrap, loop=Loop(loss=batches.loss_of_two_forwards)).run()


@pytest.mark.parametrize(
    "broadcast_buffers",
    [
        pytest.param(True, id="ddp-eager", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-nobroadcast"),
    ],
)
def test_two_forwards(torchrun, broadcast_buffers):
    assert_matches_reference(torchrun(train, broadcast_buffers, nproc=torchrun.nproc))
