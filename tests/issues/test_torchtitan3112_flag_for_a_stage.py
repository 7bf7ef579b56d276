"""https://github.com/pytorch/torchtitan/issues/3112

A split backward asks each of a stage's arguments for its autograd node. A hook drops the flag
before the model sees it, which makes no difference to that.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/torchtitan#3112",
    about="A zero-bubble pipeline fails in backward if a stage is given a keyword that is not a "
    "tensor.",
    workaround="set the value on the model, or use a schedule that does not split backward.",
    also=["pytorch/torchtitan#3584"],
    needs="pipeline",
    provided="with a zero-bubble schedule and a flag or a `BlockMask` as a keyword",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.7,<2.13",
    match=r"'\w+' object has no attribute 'requires_grad'",
    where="^_get_grad_fn_or_grad_acc$",
    in_logs={"hints": False},
    seen_on="cpu",
)


def train(kind):
    return pipeline.with_keywords(models.linears(32, 32, 32), kind, causal=True).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            "ScheduleInterleavedZeroBubble", id="pipeline-eager-zerobubble", marks=expect(BUG)
        ),
        pytest.param("ScheduleInterleaved1F1B", id="pipeline-eager-interleaved"),
    ],
)
def test_a_boolean_keyword(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=2))
