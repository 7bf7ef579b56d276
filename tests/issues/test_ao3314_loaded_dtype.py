"""https://github.com/pytorch/ao/issues/3314

Loading casts the state's DTensor to bf16, and the quantized tensor inside it ignores the cast.
"""

import pytest
import torch

from fixtures import bugs, models, resuming, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.plans.precisions import BF16, FP32
from fixtures.reference import need_an_eager_step
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.LOADED_STATE_DTYPE
STATE = bugs.SHARDED_BF16_STATE


def load(model, optimizer, folder):
    # A step makes the state to load into, which keeps pytorch/pytorch#139575 away.
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    resuming.load(model, optimizer, folder)


def train(precision, optimizer, folder):
    need_an_eager_step(optimizer, precision.stored)
    rows = widths.for_each_rank(64)
    training = Training.of(
        models.linears(256, rows), parallel.fsdp2, precision, optimizer=optimizer
    )
    fresh = parallel.fsdp2(precision.apply(models.linears(256, rows, seed=1)))
    return training.run_resumed(fresh, folder, load)


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [
        pytest.param(BF16, ADAMW_8BIT, id="fsdp2-bf16-eager-adamw8bit", marks=expect(BUG, STATE)),
        pytest.param(
            FP32, ADAMW_8BIT, id="fsdp2-fp32-eager-adamw8bit", marks=expect(bugs.UNSAVED_STATE)
        ),
        pytest.param(BF16, ADAMW, id="fsdp2-bf16-eager-adamw"),
    ],
)
def test_resuming(torchrun, precision, optimizer, tmp_path):
    runs = torchrun(train, precision, optimizer, tmp_path, nproc=torchrun.nproc)
    assert_matches_reference(runs)
