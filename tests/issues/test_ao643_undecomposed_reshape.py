"""https://github.com/pytorch/ao/issues/643

Without autograd, `reshape` reaches a tensor subclass as itself and not as a view.
"""

import pytest
import torch

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import FLOAT8
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#643",
    about="A float8 model cannot be evaluated under `torch.inference_mode`.",
    workaround="use `torch.no_grad`.",
    needs="float8 evaluate",
    provided="under `torch.inference_mode`",
    upstream=("fixed", "2026-12-31"),
    when="torchao>=0.4,<0.5",
    match=r"attempting to run aten\.reshape\.default, this is not supported",
    in_logs={"where": "^torchao/float8/"},
    seen_on="cpu",
)


class InInferenceMode(Loop):
    def evaluate(self, model, data):
        with torch.inference_mode():
            super().evaluate(model, data)


def train(loop):
    model = models.linears(32, 32, 32)
    return Training.of(model, parallel.ddp, FLOAT8, loop=loop(evaluates=True)).run()


@pytest.mark.parametrize(
    "loop",
    [
        pytest.param(InInferenceMode, id="ddp-float8-eager-evaluate-inference", marks=expect(BUG)),
        pytest.param(Loop, id="ddp-float8-eager-evaluate-nograd"),
    ],
)
def test_validation_first(torchrun, loop):
    assert_matches_reference(torchrun(train, loop, nproc=torchrun.nproc))
