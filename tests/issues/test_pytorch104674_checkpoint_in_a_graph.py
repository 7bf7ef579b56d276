"""https://github.com/pytorch/pytorch/issues/104674

Dynamo traces a checkpoint as a higher-order operator, and DDPOptimizer turns down any graph that
has one.
"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#104674",
    about="Compiling under DDP fails on a model with activation checkpointing or an autograd "
    "function.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    needs="ddp compile model recompute",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.1,<2.6",
    match="DDPOptimizer backend: Found a higher order op in the graph",
    seen_on="cpu",
)


class Recomputing(wiring.Pair):
    def forward(self, hidden):
        return self.second(checkpoint(self.first, hidden, use_reentrant=False).tanh())


def train(split_graph):
    def wrap(model):
        return torch.compile(parallel.ddp(model), backend="aot_eager")

    torch._dynamo.config.optimize_ddp = split_graph
    return Training.of(models.around(Recomputing()), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-aot-recompute", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-aot-recompute-unsplit"),
    ],
)
def test_a_checkpointed_layer(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))
