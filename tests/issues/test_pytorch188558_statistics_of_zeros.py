"""https://github.com/pytorch/pytorch/issues/188558

Each stage first runs on zeros, in training mode, and its buffers are not put back.
"""

import pytest
from torch import nn

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel, pipeline
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#188558",
    about="A pipeline silently counts the forward pass that finds its shapes into batch norm's "
    "statistics.",
    workaround="give `PipelineStage` both `input_args` and `output_args`.",
    needs="pipeline",
    provided="with batch norm",
    upstream=("closed", "2026-12-26", "a pull request"),
    when="torch>=2.6,<2.14",
    match="AssertionError: batch norm counted 7 of 6 batches",
    in_logs=[],
    seen_on="cpu",
)


def train(staged):
    norm = nn.BatchNorm1d(32)
    model = models.around(norm)
    if staged:
        training = pipeline.training(model)
    else:
        training = Training.of(model, parallel.ddp, loop=Loop(micro_batches=2))
    run = training.run()
    if any(norm is module for module in training.model.modules()):
        counted, micro_batches = int(norm.num_batches_tracked), 2 * run.steps
        assert counted == micro_batches, f"batch norm counted {counted} of {micro_batches} batches"
    return run


@pytest.mark.parametrize(
    "staged",
    [
        pytest.param(True, id="pipeline-gpipe-eager", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_running_statistics(torchrun, staged):
    assert_matches_reference(torchrun(train, staged, nproc=2))
