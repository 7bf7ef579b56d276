"""https://github.com/pytorch/pytorch/issues/158719

Each rank reduces only the gradients that it has. Experts of different sizes hang, as reported;
those of one size are added to each other.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#158719",
    about="FSDP2 silently mixes the gradients of two experts when ranks use different ones.",
    workaround="run every expert on every rank, or call `set_reduce_scatter_unused_params(True)` "
    "where it exists.",
    also=["pytorch/torchtitan#2747"],
    needs="fsdp2 moe",
    provided="if ranks use different experts",
    upstream=(
        "by design",
        "2026-12-26",
        "the thread is open, but FSDP2 assumes that ranks run the same layers",
    ),
    when="torch>=2.3",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r".*experts\.0\.weight",
        "size": (0.6, 2),
        "count": 2,
    },
    seen_on="cpu",
)


def train(run_all):
    loop = Loop(loss=wiring.routed(lambda batch: [batch.index % 2], run_all))
    return Training.of(models.around(wiring.Experts()), parallel.fsdp2, loop=loop).run()


@pytest.mark.parametrize(
    "run_all",
    [
        pytest.param(False, id="fsdp2-eager", marks=expect(BUG)),
        pytest.param(True, id="fsdp2-eager-all"),
    ],
)
def test_an_expert_for_each_rank(torchrun, run_all):
    assert_matches_reference(torchrun(train, run_all, nproc=torchrun.nproc))
