"""https://github.com/pytorch/pytorch/issues/187437

The child is sharded again after the first recomputation, and not gathered for the second.
"""

import pytest

from fixtures import available, batches, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#187437",
    about="Two forwards through a checkpointed block with an FSDP2 child fail in backward.",
    workaround="run a backward after each forward.",
    also=["pytorch/pytorch#153354"],
    needs="fsdp2 recompute",
    provided="with two forwards before one backward",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.3,<2.11",
    match=r"aten\.\w+\.default:? got mixed torch\.Tensor and DTensor",
    in_logs={"where": "utils/checkpoint", "sure": False, "hints": False},
    seen_on="cpu",
)


def wrap(model):
    available.need("checkpoint", "torch.distributed._composable")(model.layers[1])
    parallel.need_fully_shard()(model.layers[1].first, mesh=parallel.mesh())
    return model


def train(loss):
    # The rest of the model is not data-parallel, so both ranks get the same data.
    return Training.of(
        models.around(wiring.Pair()), wrap, split=Split(), loop=Loop(loss=loss)
    ).run()


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(batches.loss_of_two_forwards, id="fsdp2-eager-twice", marks=expect(BUG)),
        pytest.param(batches.loss, id="fsdp2-eager-once"),
    ],
)
def test_one_backward(torchrun, loss):
    assert_matches_reference(torchrun(train, loss, nproc=torchrun.nproc))
