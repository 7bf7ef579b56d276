"""https://github.com/pytorch/pytorch/issues/111794

DDPOptimizer splits the graph there, so the region starts in one part and ends in another.
"""

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.precisions import Precision
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#111794",
    about="Compiling under DDP fails if an autocast region inside the model spans two of DDP's "
    "buckets.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`, or start autocast outside the "
    "model.",
    needs="ddp mixed compile model",
    provided="if autocast starts inside the model",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.1,<2.2",
    match="NotImplementedError",
    where="backends/distributed",
    in_logs={"hints": False, "sure": False},
    seen_on="cpu",
)


class Casting(wiring.Pair):
    def forward(self, hidden):
        with torch.autocast(hidden.device.type, torch.bfloat16):
            hidden = super().forward(hidden)
        return hidden.float()


def train(split_graph):
    def wrap(model):
        return torch.compile(parallel.ddp(model, bucket_cap_mb=1), backend="aot_eager")

    torch._dynamo.config.optimize_ddp = split_graph
    model = models.around(Casting(width=512), 512)
    return Training.of(model, wrap, Precision(narrowest="bf16"), compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-mixed-compile-aot", marks=expect(BUG)),
        pytest.param(False, id="ddp-mixed-compile-aot-unsplit"),
    ],
)
def test_autocast_inside(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))
