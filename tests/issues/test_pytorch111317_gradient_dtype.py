"""https://github.com/pytorch/pytorch/issues/111317

It takes transformers' Llama with `use_orig_params=True`, and three micro-batches or more outside
`no_sync`. With a single one nothing is raised, and a block's gradients go missing instead.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import FP32, MIXED
from fixtures.reference import Reference
from fixtures.training import Training, compile_with
from multirank.bugs.marker import Bug, expect

pytestmark = pytest.mark.acceptance

REPORT = Bug(
    "pytorch/pytorch#111317",
    about="FSDP1 with mixed precision assigns a bf16 gradient to an fp32 parameter under "
    "torch.compile.",
    workaround="train in fp32, or without compile.",
    also=["pytorch/pytorch#116409"],
    needs="fsdp1 mixed compile model llama",
    upstream=("open", "2026-12-26"),
    when="torch>=2.1,<2.2",
    in_logs={"where": "_writeback_orig_params|^pre_unshard$"},
    seen_on="cpu",
)
BUG = REPORT.but(
    match="assign a gradient with dtype 'c10::BFloat16' to a tensor with dtype 'float'",
    where="_writeback_orig_params",
)
SILENT = REPORT.but(
    mismatch={
        "step": 2,
        "kind": "gradient",
        "tensor": r"model\.layers\.0\..*",
        "problem": "missing",
    }
)


def train(backend, precision=MIXED, micro_batches=3):
    model = models.llama(layers=1)
    models.unshare_buffers(model)  # or pytorch/pytorch#108211 gets there first
    reference = Reference(model, precision)
    model = compile_with(parallel.fsdp1(model, precision, use_orig_params=True), backend)
    return Training(model, reference, loop=Loop(micro_batches), compiled=bool(backend)).run()


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(("eager",), id="fsdp1-mixed-compile-dynamo", marks=expect(BUG)),
        pytest.param(("inductor",), id="fsdp1-mixed-compile-inductor", marks=expect(BUG)),
        pytest.param(
            ("eager", MIXED, 1), id="fsdp1-mixed-compile-dynamo-single", marks=expect(SILENT)
        ),
        # The controls.
        pytest.param((None,), id="fsdp1-mixed-eager"),
        pytest.param(("eager", FP32), id="fsdp1-fp32-compile-dynamo"),
    ],
)
def test_accumulation(torchrun, recipe):
    assert_matches_reference(torchrun(train, *recipe, nproc=torchrun.nproc))
