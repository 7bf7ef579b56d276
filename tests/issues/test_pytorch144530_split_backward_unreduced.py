"""https://github.com/pytorch/pytorch/issues/144530

A split backward calls `autograd.grad` and stores the results itself, so DDP's hooks never fire.
"""

import pytest
import torch

import multirank
from fixtures import available, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel, pipeline
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#144530",
    about="Under a zero-bubble pipeline, DDP silently does not average the gradients of later "
    "stages.",
    workaround="use a schedule that does not split backward, such as interleaved 1F1B.",
    needs="ddp pipeline",
    provided="with a zero-bubble schedule",
    upstream=("open", "2026-12-31"),
    when="torch>=2.7",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.weight",
        "size": (0.9, 1.1),
        "count": 1,
    },
    seen_on="cpu",
)


def train(kind):
    def wrap(model):
        stage = pipeline.keep_stage(model, mesh["pp"])
        return parallel.ddp(stage, process_group=mesh["dp"].get_group())

    available.need("PipelineStage")
    mesh = parallel.mesh(pp=2, dp=2)
    # With examples: a trial pass to find the shapes would upset DDP's reducer.
    hidden = torch.zeros(2, 32, 32, device=multirank.device(), requires_grad=True)
    given = hidden if mesh["pp"].get_local_rank() else hidden.new_zeros(2, 32, dtype=torch.int64)
    examples = {"input_args": given, "output_args": hidden}
    loop = pipeline.Listed(2, mesh=mesh["pp"], kind=kind, examples=examples)
    model = models.linears(32, 32, 32)
    return Training.of(model, wrap, split=Split.over(mesh["dp"]), loop=loop).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            "ScheduleInterleavedZeroBubble", id="ddp-pipeline-eager-zerobubble", marks=expect(BUG)
        ),
        pytest.param("ScheduleInterleaved1F1B", id="ddp-pipeline-eager-interleaved"),
    ],
)
def test_replicated_stages(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=4))
