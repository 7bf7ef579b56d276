"""https://github.com/pytorch/pytorch/issues/159709

The result's first stride is a product of two symbols. The graph must return it, and the tracer
never saw it computed.
"""

import pytest
import torch
import torch.distributed as dist

from fixtures import available, bugs, models, widths
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel, tensor_parallel
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.UNTRACKED_STRIDE
EARLIER = bugs.UNHASHABLE_STRIDE


class Summed(wiring.Pair):
    def forward(self, hidden):
        hidden = self.first(hidden)
        return self.second(self.inner(hidden, hidden.tanh()))


def train(dynamic, with_fsdp2):
    def wrap(model):
        model.layers[1].inner = torch.compile(torch.add, backend="aot_eager", dynamic=dynamic)
        tensor_parallel.pair(model, mesh["tensor"], use_local_output=False)
        return parallel.fsdp2(model, over=mesh["data"]) if with_fsdp2 else model

    available.need_public("DTensor")
    data = 1 + with_fsdp2
    mesh = parallel.mesh(data=data, tensor=dist.get_world_size() // data)
    model, split = models.around(Summed(torch.add)), Split.over(mesh["data"])
    return Training.of(model, wrap, split=split, compiled=True).run()


@pytest.mark.parametrize(
    ("dynamic", "with_fsdp2"),
    [
        pytest.param(True, False, id="tp-compile-aot", marks=expect(BUG, EARLIER)),
        pytest.param(True, True, id="fsdp2-tp-compile-aot", marks=expect(BUG, EARLIER)),
        pytest.param(False, False, id="tp-compile-aot-static"),
    ],
)
def test_a_residual_sum(torchrun, dynamic, with_fsdp2):
    ranks = 4 if with_fsdp2 else widths.dividing(32, torchrun.nproc)
    assert_matches_reference(torchrun(train, dynamic, with_fsdp2, nproc=ranks))
