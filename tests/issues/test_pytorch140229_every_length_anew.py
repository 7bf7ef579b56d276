"""https://github.com/pytorch/pytorch/issues/140229

To run the next part of a split graph on fake tensors, DDPOptimizer takes the strides of Inductor's
results as plain numbers. That fixes the length which was meant to be a symbol.
"""

import pytest
import torch
from torch import nn

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#140229",
    about="Under DDP, Inductor silently compiles the model again for every new sequence length.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    also=["pytorch/pytorch#125641"],
    needs="ddp compile model inductor",
    provided="with sequences of varying length",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.2,<2.6",
    mismatch={"kind": "feature", "count": 1},
    match="compiled again on every step",
    in_logs=[],
    seen_on="cpu",
)
EARLIER = bugs.SYMBOLIC_SIZES_IN_A_BUCKET  # at the second length


def train(split_graph):
    def wrap(model):
        model.layers[1] = torch.compile(model.layers[1], backend="inductor")
        return parallel.ddp(model, bucket_cap_mb=1)

    torch._dynamo.config.optimize_ddp = split_graph
    model = models.around(wiring.Pair(nn.Identity(), 512), 512)
    training = Training.of(model, wrap, compiled=True)
    for length in (8, 10, 12):
        training.length = length
        training.step()
    return training.run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-inductor", marks=expect(BUG, EARLIER)),
        pytest.param(False, id="ddp-compile-inductor-unsplit"),
    ],
)
def test_growing_sequences(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))
