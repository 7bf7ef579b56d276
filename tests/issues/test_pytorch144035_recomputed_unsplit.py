"""A compiled function under activation checkpointing and DDP saves other tensors when it is
recomputed.

https://github.com/pytorch/pytorch/issues/144035

Only the first forward compiles, and checkpointing counts the tensors that tracing saves too: twice
as many as in the recomputation.

Workaround: set `torch._dynamo.config.optimize_ddp = False`.
"""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training

bug = partial(
    pytest.mark.known_bug,
    "pytorch/pytorch#144035",
    match="CheckpointError: .* A different number of tensors was saved",
    seen_on="cpu",
    needs="ddp compile model recompute",
    upstream=("closed", "2026-12-26"),
    in_logs={"sure": False},
)
BUG = bug(when="torch>=2.1,<2.7")
EARLIER = bug(when="torch>=2.1,<2.5")  # there, the workaround does not help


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
        pytest.param("eager", True, id="ddp-compile-dynamo", marks=BUG),
        pytest.param("eager", False, id="ddp-compile-dynamo-unsplit", marks=EARLIER),
        pytest.param(None, True, id="ddp-eager"),
    ],
)
def test_weights_across_buckets(torchrun, backend, split_graph):
    assert_matches_reference(torchrun(train, backend, split_graph, nproc=torchrun.nproc))
