"""https://github.com/pytorch/pytorch/pull/152735

Compiled autograd traces the hooks of DDP's C++ reducer as doing nothing. The check against that
asserted a string, so it always held. The fix refuses the combination.
"""

from functools import partial

import pytest
import torch

from fixtures import available, models
from fixtures.gaps import assert_matches_reference, may_be_refused
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#152735",
    about="Under compiled autograd, DDP silently never averages gradients.",
    workaround='set `torch._dynamo.config.optimize_ddp = "python_reducer"`, and compile the model.',
    needs="ddp compile model",
    provided="with compiled autograd",
    upstream=("fixed", "2026-12-31", "it is now refused"),
    when="torch>=2.6,<2.8",
    mismatch={"step": 1, "kind": "gradient", "size": (0.85, 0.97), "count": 2},
    seen_on="cpu",
)


class Traced(Loop):
    def through(self, model, batch, parts):
        enable = available.need("_enable", "torch._dynamo.compiled_autograd")
        loss = self.forward(model, batch) / parts
        with enable(partial(torch.compile, backend="eager")):
            loss.backward()
        return loss.item()


def train(traced):
    loop = Traced() if traced else Loop()
    return Training.of(models.linears(32, 32, 32), parallel.ddp, loop=loop, compiled=traced).run()


@pytest.mark.parametrize(
    "traced",
    [
        pytest.param(True, id="ddp-compile-dynamo", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_backward_as_a_graph(torchrun, traced):
    with may_be_refused("not compatible with C++ DDP Reducer", traced):
        assert_matches_reference(torchrun(train, traced, nproc=2))  # the signature is for two
