"""https://github.com/pytorch/pytorch/issues/196227

The second block recompiles with the float as a symbol, as with stochastic depth. DDPOptimizer
splits the graph at DDP's buckets, and takes every output of a part for a tensor. A size that
turns out to be fixed crosses as an int, and fails alike: pytorch/pytorch#134182.
"""

import pytest
import torch
from packaging.version import Version
from torch import nn

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#196227",
    about="Compiling under DDP fails when a float that differs between blocks crosses a split of "
    "the graph.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    needs="ddp compile block",
    provided="if a float differs between the blocks",
    upstream=("open", "2026-12-26"),
    when="torch>=2.7",
    match="'float' object has no attribute 'meta'",
    in_logs=bugs.under_ddp("'float' object has no attribute 'meta'"),
    seen_on="cpu",
)
FIXED_SIZE = Bug(
    "pytorch/pytorch#134182",
    about="Compiling under DDP with dynamic shapes fails when a size that turns out to be fixed "
    "crosses a split of the graph.",
    workaround="set `torch._dynamo.config.optimize_ddp = False`.",
    needs="ddp compile model",
    provided="with dynamic shapes",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.3",
    match="'int' object has no attribute 'meta'",
    where="backends/distributed",
    in_logs=bugs.under_ddp("'int' object has no attribute 'meta'"),
    seen_on="cpu",
)


class Damped(wiring.Pair):
    def __init__(self, rate):
        super().__init__(width=512)
        self.rate = rate

    def forward(self, hidden):
        for layer in (self.first, self.second):
            kept = 1.0 - self.rate
            hidden = (
                hidden + layer(hidden) * torch.empty_like(hidden).bernoulli_(kept).fill_(1) / kept
            )
        return hidden


def train(split_graph):
    def wrap(model):
        for block in model.layers[1]:
            block.compile(backend="aot_eager")
        return parallel.ddp(model, bucket_cap_mb=1)

    torch._dynamo.config.optimize_ddp = split_graph
    model = models.around(nn.Sequential(Damped(0.1), Damped(0.2)), width=512)
    return Training.of(model, wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-aot", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-aot-unsplit"),
    ],
)
def test_blocks_of_two_rates(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))


class Placed(wiring.Pair):
    def __init__(self):
        super().__init__(width=512)

    def forward(self, hidden):
        rows, length, width = hidden.shape
        twice = length * 2
        hidden = self.second(self.first(hidden))
        hidden = hidden + hidden.new_ones(32, 1)  # this fixes the length, after the split
        return hidden.reshape(rows, twice, -1).tanh().reshape(rows, length, width)


def train_with_dynamic_shapes(split_graph):
    def wrap(model):
        model.layers[1].compile(backend="aot_eager", dynamic=True)
        return parallel.ddp(model, bucket_cap_mb=1)

    torch._dynamo.config.optimize_ddp = split_graph
    return Training.of(models.around(Placed(), width=512), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-aot", marks=expect(FIXED_SIZE)),
        pytest.param(False, id="ddp-compile-aot-unsplit"),
    ],
)
def test_a_size_that_is_fixed_late(torchrun, split_graph):
    if Version(torch.__version__) < Version("2.3"):
        pytest.skip("this torch fails earlier, as it splits a graph with dynamic shapes")
    ranks = torchrun(train_with_dynamic_shapes, split_graph, nproc=torchrun.nproc)
    assert_matches_reference(ranks)
