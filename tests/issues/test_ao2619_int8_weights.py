"""https://github.com/pytorch/ao/issues/2619

It flattens the parameters into one tensor to broadcast them, and the int8 subclass has no `cat` for
that.
"""

import pytest

from fixtures import available, bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/ao#2619",
    about="DDP cannot wrap a model with torchao's int8 training weights.",
    needs="ddp",
    provided="with torchao's int8 training weights",
    upstream=("feature request", "2026-12-26", "it asks for an operator that the weights lack"),
    when="torchao>=0.5",
    match=r"op='aten\.cat'|function: aten\.cat|Int8QTLinearWeight\.cat only supports",
    in_logs={"where": "parallel/distributed", "hints": False},
    seen_on="cpu",
)


def train(int8):
    def wrap(model):
        if int8:
            recipe = available.need(
                "int8_weight_only_quantized_training", "torchao.prototype.quantized_training"
            )
            available.need("quantize_", "torchao.quantization")(model, recipe())
        return parallel.ddp(model)

    return Training.of(models.linears(32, 32, 32, bias=True), wrap).run()


@pytest.mark.parametrize(
    "int8",
    [
        pytest.param(True, id="ddp-eager-int8", marks=expect(BUG, bugs.ANY_SUBCLASS)),
        pytest.param(False, id="ddp-eager"),
    ],
)
def test_wrapping(torchrun, int8):
    assert_matches_reference(torchrun(train, int8, nproc=torchrun.nproc))
