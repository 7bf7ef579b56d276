"""https://github.com/pytorch/ao/issues/2286

The table that decodes the state is made in the default dtype, and the step works in fp32.
"""

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW_8BIT
from fixtures.plans.precisions import BF16
from fixtures.reference import need_an_eager_step
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#2286",
    about="AdamW8bit and AdamW4bit cannot step while torch's default dtype is bf16.",
    workaround="set the default dtype back to fp32 once the model is built.",
    needs="adamw8bit|adamw4bit bf16",
    provided="after `torch.set_default_dtype(torch.bfloat16)`",
    upstream=("fixed", "2026-12-31", "a pull request"),
    when="torchao>=0.10,<0.13",
    match=r"(?s)lerp.*expected dtype (torch\.bfloat16|c10::BFloat16) for `end`",
    in_logs={"where": "^torchao/.*optim", "sure": False, "hints": False},
    seen_on="cpu",
)


def train(default):
    need_an_eager_step(ADAMW_8BIT, torch.bfloat16)
    model = models.linears(1024, 6)
    training = Training.of(model, parallel.ddp, BF16, optimizer=ADAMW_8BIT, quantized=True)
    # Only during the step, so that the reference keeps its own arithmetic.
    training.stepper.register_step_pre_hook(lambda *_: torch.set_default_dtype(default))
    training.stepper.register_step_post_hook(lambda *_: torch.set_default_dtype(torch.float32))
    return training.run()


@pytest.mark.parametrize(
    "default",
    [
        pytest.param(torch.bfloat16, id="ddp-bf16-eager-adamw8bit-changed", marks=expect(BUG)),
        pytest.param(torch.float32, id="ddp-bf16-eager-adamw8bit"),
    ],
)
def test_first_step(torchrun, default):
    assert_matches_reference(torchrun(train, default, nproc=torchrun.nproc))
