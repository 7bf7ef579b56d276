"""https://github.com/pytorch/pytorch/issues/111636

DDPOptimizer runs each part of the split graph on fake tensors, without the Python dispatcher. A
batched matmul then asks for sizes that are symbols.
"""

import pytest
import torch

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.SYMBOLIC_SIZES_IN_A_BUCKET
# It came back, where the matmul asks for the number of elements.
AGAIN = BUG.but(
    when="torch>=2.8,<2.9",
    match=r"Cannot call numel\(\) on tensor with symbolic sizes/strides",
    in_logs=bugs.under_ddp(r"Cannot call numel\(\) on tensor with symbolic sizes/strides"),
)


def attend(hidden):
    return torch.matmul(hidden, hidden.transpose(-1, -2)).softmax(-1) @ hidden


def train(split_graph):
    def wrap(model):
        model.layers[1] = torch.compile(model.layers[1], backend="eager", dynamic=True)
        return parallel.ddp(model, bucket_cap_mb=1)

    torch._dynamo.config.optimize_ddp = split_graph
    return Training.of(models.around(wiring.Pair(attend, 512), 512), wrap, compiled=True).run()


@pytest.mark.parametrize(
    "split_graph",
    [
        pytest.param(True, id="ddp-compile-dynamo", marks=expect(BUG, AGAIN)),
        pytest.param(False, id="ddp-compile-dynamo-unsplit"),
    ],
)
def test_attention_of_any_length(torchrun, split_graph):
    assert_matches_reference(torchrun(train, split_graph, nproc=torchrun.nproc))
