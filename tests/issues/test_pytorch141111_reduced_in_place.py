"""https://github.com/pytorch/pytorch/issues/141111

Megatron's tensor parallelism reduces a gradient inside an autograd function. Dynamo rewrites that
all-reduce as a copy into the gradient, which AOTAutograd forbids. Every rank has the same data
here, so the average should change nothing.
"""

import pytest
import torch
import torch.distributed as dist

from fixtures import models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#141111",
    about="Compiling fails on an autograd function whose backward all-reduces its gradient in "
    "place.",
    workaround="clone the gradient first.",
    needs="ddp|tp compile model",
    provided="with `all_reduce` in the backward of an autograd function",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.3,<2.7",
    match="Found an input to the backward that was mutated during the backward pass",
    in_logs={"sure": False},  # any other write to a gradient gets these words too
    seen_on="cpu",
)


def train(clone):
    class Averaged(torch.autograd.Function):
        @staticmethod
        def forward(_, hidden):
            return hidden.clone()

        @staticmethod
        def backward(_, gradient):
            gradient = gradient.clone() if clone else gradient
            dist.all_reduce(gradient)
            return gradient / 2

    def wrap(model):
        model.layers[1].inner = lambda hidden: Averaged.apply(hidden.tanh())
        return parallel.ddp(wiring.compile_inner(model, "aot_eager"))

    torch._dynamo.config.optimize_ddp = False  # or pytorch/pytorch#104674 gets there first
    return Training.of(models.around(wiring.Pair()), wrap, split=Split(), compiled=True).run()


@pytest.mark.parametrize(
    "clone",
    [
        pytest.param(False, id="ddp-compile-aot", marks=expect(BUG)),
        pytest.param(True, id="ddp-compile-aot-cloned"),
    ],
)
def test_a_reduction_in_backward(torchrun, clone):
    assert_matches_reference(torchrun(train, clone, nproc=2))
