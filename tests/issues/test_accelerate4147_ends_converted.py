"""https://github.com/huggingface/accelerate/issues/4147

The default filter looks for the model's first and last layers inside each layer that it is given.
"""

import pytest

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import Precision
from fixtures.reference import Reference
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#4147",
    about="`convert_model_to_fp8_ao` silently converts the first and last layers to float8, which "
    "it is meant to leave.",
    workaround="pass `module_filter_func=None`.",
    needs="float8",
    provided="through accelerate's `convert_model_to_fp8_ao`",
    upstream=("fixed", "2026-12-31", "a pull request"),
    when="accelerate>=1.4,<1.15",
    match=r"AssertionError: layers \[0, 1, 2\] are in float8",
    in_logs=[],
    seen_on="cpu",
)


def train(options):
    config = available.need("Float8LinearConfig")(emulate=True)
    model = models.linears(32, 32, 32, 32)
    available.need("convert_model_to_fp8_ao", "accelerate.utils")(model, config, **options)
    kind = available.need("Float8Linear")
    converted = [number for number, layer in enumerate(model.layers) if isinstance(layer, kind)]
    assert converted == [1], f"layers {converted} are in float8"
    reference = Reference(model, Precision("float8"))
    return Training(parallel.fsdp2(model), reference).run()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="fsdp2-float8-eager-default", marks=expect(BUG)),
        pytest.param({"module_filter_func": None}, id="fsdp2-float8-eager-none"),
    ],
)
def test_conversion(torchrun, options):
    assert_matches_reference(torchrun(train, options, nproc=torchrun.nproc))
