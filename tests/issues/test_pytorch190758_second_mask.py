"""https://github.com/pytorch/pytorch/issues/190758

The partitioner recomputes random operations like any others, without the random state of forward.
"""

import pytest
import torch
from torch import nn

from fixtures import available, batches, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#190758",
    about="Under an activation memory budget, backward silently draws a new dropout mask.",
    workaround="leave `activation_memory_budget` at 1, and use `torch.utils.checkpoint`.",
    also=["pytorch/pytorch#190717"],
    needs="compile model",
    provided="with dropout and an `activation_memory_budget`",
    upstream=("open", "2026-12-26", "a fix is proposed"),
    when="torch>=2.4",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        "factor": (0.4, 0.79),
        "count": 4,
    },
    seen_on="cpu",
)


def seeded_loss(model, batch):
    torch.manual_seed(batch.index)  # so that the reference draws the same mask
    return batches.loss(model, batch)


def train(budget):
    available.need("activation_memory_budget", "torch._functorch.config")
    torch._functorch.config.activation_memory_budget = budget

    def wrap(model):
        return torch.compile(parallel.ddp(model), backend="aot_eager")

    model = models.around(wiring.Pair(nn.Dropout(0.5)))
    return Training.of(model, wrap, loop=Loop(loss=seeded_loss), compiled=True).run()


@pytest.mark.parametrize(
    "budget",
    [
        pytest.param(0.0, id="ddp-compile-aot-budget0", marks=expect(BUG)),
        pytest.param(1.0, id="ddp-compile-aot-budget1"),
    ],
)
def test_dropout(torchrun, budget):
    assert_matches_reference(torchrun(train, budget, nproc=torchrun.nproc))
