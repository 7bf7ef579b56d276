"""https://github.com/pytorch/pytorch/issues/104674

Dynamo traces a checkpoint as a higher-order operator, and DDPOptimizer turns down any graph that
has one.
"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.CHECKPOINT_IN_A_GRAPH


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
