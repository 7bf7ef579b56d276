"""https://github.com/pytorch/pytorch/issues/104336

A parameter that changes its device or its dtype gets a new gradient accumulator, and DDP's hook
stays on the old one. The report moves the model to the CPU, which takes an accelerator.
"""

import pytest
import torch

import multirank
from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#104336",
    about="DDP silently stops averaging gradients once its model has been moved to another device "
    "or dtype and back.",
    workaround="wrap the model in DDP again after moving it.",
    also=["Lightning-AI/pytorch-lightning#17937"],
    needs="ddp",
    provided="if the wrapped model is moved or cast",
    upstream=("closed", "2026-12-31"),
    when="torch>=2.1",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.0\.weight",
        # A rank has its own gradient, in place of the mean of several that point other ways.
        "size": lambda ranks: (0.8 * (1 - 1 / ranks) ** 0.5, 1.2 * (ranks - 1) ** 0.5),
        "count": 2,
    },
    seen_on="cpu",
)


def train(away, wrapped_first):
    if away == multirank.device().type:
        pytest.skip("the model is on the CPU already")

    def moved(model):
        return model.to(away).to(multirank.device(), torch.float32)

    def wrap(model):
        return moved(parallel.ddp(model)) if wrapped_first else parallel.ddp(moved(model))

    return Training.of(models.linears(32, 32, 32), wrap).run()


@pytest.mark.parametrize(
    ("away", "wrapped_first"),
    [
        pytest.param("cpu", True, id="ddp-eager-moved", marks=expect(BUG)),
        pytest.param(torch.float64, True, id="ddp-eager-cast", marks=expect(BUG)),
        pytest.param(torch.float64, False, id="ddp-eager-cast-before"),
    ],
)
def test_round_trip(torchrun, away, wrapped_first):
    assert_matches_reference(torchrun(train, away, wrapped_first, nproc=torchrun.nproc))
