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
from multirank.standins import needed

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


class Listed(pipeline.Staged):
    """For schedules that take a list of stages."""

    def schedule(self, model):
        if model not in self._schedules:
            make = available.need(self.kind, "torch.distributed.pipelining")
            available.need_argument(make, "scale_grads")
            needed.by("pipeline")
            place = self.mesh.get_local_rank(), 2, multirank.device()
            # With examples: a trial pass to find the shapes would upset DDP's reducer.
            hidden = torch.zeros(2, 32, 32, device=multirank.device(), requires_grad=True)
            given = hidden if place[0] else hidden.new_zeros(2, 32, dtype=torch.int64)
            stage = available.need("PipelineStage")(
                model, *place, input_args=given, output_args=hidden, group=self.mesh.get_group()
            )
            self._schedules[model] = make([stage], 2, loss_fn=self._loss)
        return self._schedules[model]


def train(kind):
    def wrap(model):
        stage = pipeline.keep_stage(model, mesh["pp"])
        return parallel.ddp(stage, process_group=mesh["dp"].get_group())

    available.need("PipelineStage")
    mesh = parallel.mesh(pp=2, dp=2)
    loop = Listed(2, mesh=mesh["pp"], kind=kind)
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
