"""https://github.com/pytorch/pytorch/issues/79171

In the first step DDP sends backward through every result, so it counts the spare head as used. In
later steps it waits for that head's gradient.
"""

from functools import partial

import pytest

import multirank
from fixtures import batches, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#79171",
    about="DDP with `static_graph` fails after a few steps if the loss leaves out one of the "
    "model's results.",
    workaround="use `find_unused_parameters` in its place, or return only what the loss uses.",
    also=["pytorch/pytorch#97030"],
    needs="ddp",
    provided="with `static_graph` and a result that the loss does not use",
    upstream=("open", "2026-12-31"),
    when="torch>=2.1",
    match="Expected to have finished reduction in the prior iteration.*training graph has changed",
    in_logs={"sure": False},  # a graph that does change gets these words too
    seen_on="cpu",
)


class TwoHeads(wiring.Pair):
    def forward(self, hidden):
        return self.first(hidden), self.second(hidden)


def loss(model, batch):
    return batches.cross_entropy(model(batch.inputs)[0], batch.targets)


def train(returns_both):
    model = models.linears(32, 32)
    model.layers.append(TwoHeads().to(multirank.device()))
    if not returns_both:
        model.register_forward_hook(lambda _, __, results: results[:1])
    wrap = partial(parallel.ddp, static_graph=True)
    return Training.of(model, wrap, loop=Loop(loss=loss)).run(4)


@pytest.mark.parametrize(
    "returns_both",
    [
        pytest.param(True, id="ddp-eager-static-unused", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-static"),
    ],
)
def test_a_spare_head(torchrun, returns_both):
    assert_matches_reference(torchrun(train, returns_both, nproc=torchrun.nproc))
