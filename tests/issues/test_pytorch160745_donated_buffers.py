"""https://github.com/pytorch/pytorch/pull/160745

DDPOptimizer makes a graph of each bucket, and Inductor compiles every backward with the last one's
list of buffers that it may overwrite. Here the middle graph overwrites its gate, which the first
still needs.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#160745",
    about="Under DDP, Inductor's backward silently overwrites an activation that another bucket "
    "needs.",
    workaround="set `torch._functorch.config.donated_buffer = False`.",
    needs="ddp compile model inductor",
    provided="if the model spans several of DDP's buckets",
    upstream=("fixed", "2026-12-31"),
    when="torch>=2.6,<2.9",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        "size": (0.15, 0.17),
        "count": 2,
    },
    seen_on="cpu",
)


class Gated(wiring.Pair):
    def __init__(self):
        super().__init__(three_buckets, 512)
        self.third = nn.Linear(512, 512, bias=False)

    def forward(self, hidden):
        return self.inner(hidden.flatten(0, 1), *self.parameters()).view_as(hidden)


def three_buckets(rows, first, second, third):
    gated = functional.linear(functional.linear(rows, first), second) * rows
    return functional.linear(gated, third).square()


def train(split_graph):
    def wrap(model):
        return parallel.ddp(wiring.compile_inner(model, "inductor"), bucket_cap_mb=1)

    torch._dynamo.config.optimize_ddp = split_graph
    return Training.of(models.around(Gated(), 512), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-inductor", marks=expect(BUG)),
        pytest.param(False, id="ddp-compile-inductor-unsplit"),
    ],
)
def test_a_gate_from_an_earlier_bucket(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=2))  # the signature is for two
