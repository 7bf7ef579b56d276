"""https://github.com/pytorch/pytorch/issues/149768

The norm is still a partial one when the guard of 1e-6 is added to it, so every rank adds its own.
"""

import pytest

from fixtures import batches, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#149768",
    about="Clipping FSDP2's gradients silently shrinks them too far when their norm is tiny.",
    workaround="take `full_tensor()` of the total norm, and scale the gradients by hand.",
    needs="fsdp2 clip",
    provided="if the gradients' norm is tiny",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.3,<2.10",
    mismatch={
        "step": 1,
        "kind": "gradient",
        # The guards outweigh the norm, and add up as its parts do: by their squares.
        "factor": lambda ranks: (0.99 / ranks**0.5, 1.25 / ranks**0.5),
        "count": 2,
    },
    seen_on="cpu",
)


def train(wrap, scale):
    loop = Loop(max_norm=scale / 100, loss=lambda *args: batches.loss(*args) * scale)
    return Training.of(models.linears(32, 32, 32), wrap, loop=loop).run()


@pytest.mark.parametrize(
    ("wrap", "scale"),
    [
        pytest.param(parallel.fsdp2, 1e-6, id="fsdp2-eager-tiny", marks=expect(BUG)),
        pytest.param(parallel.fsdp2, 1, id="fsdp2-eager-usual"),
        pytest.param(parallel.ddp, 1e-6, id="ddp-eager-tiny"),
    ],
)
def test_clipping(torchrun, wrap, scale):
    assert_matches_reference(torchrun(train, wrap, scale, nproc=torchrun.nproc))
