"""https://github.com/pytorch/pytorch/pull/153498

A split backward asks for the gradient of each of a stage's arguments. Here a hook drops the
positions, so that the model leaves them unused.
"""

import pytest
import torch

import multirank
from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#153498",
    about="A zero-bubble pipeline fails in backward if a stage is given a tensor that needs no "
    "gradient.",
    workaround="use a schedule that does not split backward, such as interleaved 1F1B.",
    needs="pipeline",
    provided="with a zero-bubble schedule and a tensor as a keyword",
    upstream=("fixed", "2026-12-31"),
    when="torch>=2.7,<2.8",
    match="One of the differentiated Tensors does not require grad",
    where="^stage_backward_input$",
    in_logs={"hints": False},
    seen_on="cpu",
)


def train(kind):
    positions = torch.arange(4, device=multirank.device())
    return pipeline.with_keywords(models.linears(32, 32, 32), kind, positions=positions).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            "ScheduleInterleavedZeroBubble", id="pipeline-eager-zerobubble", marks=expect(BUG)
        ),
        pytest.param("ScheduleInterleaved1F1B", id="pipeline-eager-interleaved"),
    ],
)
def test_positions_as_a_keyword(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=2))
