"""https://github.com/pytorch/pytorch/issues/192202

`set_state_dict` passes over parameters that require no gradient. Thawed later, the layer starts
again without its moments.
"""

import pytest

from fixtures import models, resuming
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#192202",
    about="Loading a checkpoint silently drops the optimizer state of a layer that is frozen just "
    "then.",
    workaround="load first, and freeze afterwards.",
    needs="resume",
    provided="with frozen weights",
    upstream=("open", "2026-12-26", "a fix is proposed"),
    when="torch>=2.2",
    mismatch={
        "kind": "resumed value",
        "tensor": r"step of layers\.0\.weight",
        "problem": "missing",
        "count": 3,
    },
    seen_on="cpu",
)


def train(frozen, folder):
    def load(model, optimizer, folder):
        layer = model.module.layers[0].requires_grad_(not frozen)
        resuming.load(model, optimizer, folder)
        layer.requires_grad_(True)

    training = Training.of(models.linears(32, 32, 32), parallel.ddp)
    return training.run_resumed(parallel.ddp(models.linears(32, 32, 32, seed=1)), folder, load)


@pytest.mark.parametrize(
    "frozen",
    [
        pytest.param(True, id="ddp-eager-frozen", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-trainable"),
    ],
)
def test_resuming(torchrun, frozen, tmp_path):
    assert_matches_reference(torchrun(train, frozen, tmp_path, nproc=torchrun.nproc))
