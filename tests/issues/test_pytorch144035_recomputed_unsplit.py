"""https://github.com/pytorch/pytorch/issues/144035

Only the first forward compiles, and checkpointing counts the tensors that tracing saves too: twice
as many as in the recomputation.
"""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

REPORT = Bug(
    "pytorch/pytorch#144035",
    about="A compiled function under activation checkpointing and DDP saves other tensors when it "
    "is recomputed.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    needs="ddp compile model recompute",
    upstream=("closed", "2026-12-26"),
    match="CheckpointError: .* A different number of tensors was saved",
    in_logs={"sure": False},
    seen_on="cpu",
)
BUG = REPORT.but(when="torch>=2.1,<2.7")
EARLIER = REPORT.but(when="torch>=2.1,<2.5")  # there, the workaround does not help


def layers(hidden, first, second):
    return functional.linear(functional.linear(hidden, first).relu(), second)


class Recomputing(wiring.Pair):
    def forward(self, hidden):
        weights = self.first.weight, self.second.weight
        return checkpoint(self.inner, hidden, *weights, use_reentrant=False)


def train(backend, split_graph):
    def wrap(model):
        return parallel.ddp(wiring.compile_inner(model, backend))

    torch._dynamo.config.optimize_ddp = split_graph
    model = models.around(Recomputing(layers, 512), 512)
    return Training.of(model, wrap, compiled=bool(backend)).run()


@pytest.mark.parametrize(
    ("backend", "split_graph"),
    [
        pytest.param("eager", True, id="ddp-compile-dynamo", marks=expect(BUG)),
        pytest.param("eager", False, id="ddp-compile-dynamo-unsplit", marks=expect(EARLIER)),
        pytest.param(None, True, id="ddp-eager"),
    ],
)
def test_weights_across_buckets(torchrun, backend, split_graph):
    assert_matches_reference(torchrun(train, backend, split_graph, nproc=torchrun.nproc))
