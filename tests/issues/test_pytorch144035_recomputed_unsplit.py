"""A compiled function under activation checkpointing and DDP saves other tensors when it is
recomputed.

https://github.com/pytorch/pytorch/issues/144035

DDPOptimizer splits its graph in forward. In backward DDP is not active, so the function is compiled
again, whole.

Workaround: set `torch._dynamo.config.optimize_ddp = False`.
"""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fixtures import blocks, models, parallel
from fixtures.gaps import assert_matches_reference
from fixtures.training import Training

BUG = pytest.mark.known_bug(
    "pytorch/pytorch#144035",
    when="torch>=0",
    match="CheckpointError: .* A different number of tensors was saved",
    seen_on="cpu",
)


def layers(hidden, first, second):
    return functional.linear(functional.linear(hidden, first).relu(), second)


class Recomputing(blocks.Pair):
    def forward(self, hidden):
        weights = self.first.weight, self.second.weight
        return checkpoint(self.inner, hidden, *weights, use_reentrant=False)


def train(split_graph):
    def wrap(model):
        return parallel.ddp(blocks.compile_inner(model, "eager"))

    torch._dynamo.config.optimize_ddp = split_graph
    return Training.of(models.around(Recomputing(layers, 512), 512), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-dynamo", marks=BUG),
        pytest.param(False, id="ddp-compile-dynamo-unsplit"),
    ],
)
def test_weights_across_buckets(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph))
