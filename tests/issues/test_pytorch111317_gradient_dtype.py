"""FSDP1 with mixed precision assigns a bf16 gradient to an fp32 parameter under torch.compile.

https://github.com/pytorch/pytorch/issues/111317, also #116409

It takes transformers' Llama with `use_orig_params=True`, and three micro-batches or more outside
`no_sync`. With a single one nothing is raised, and a block's gradients go missing instead.

Workaround: train in fp32, or without compile.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.loops import Loop
from fixtures.plans.precisions import FP32, MIXED
from fixtures.reference import Reference
from fixtures.training import Training, compile_with

pytestmark = pytest.mark.acceptance

bug = partial(
    pytest.mark.known_bug,
    "pytorch/pytorch#111317",
    when="torch>=2.1,<2.2",
    seen_on="cpu",
    needs="fsdp1 mixed compile model llama",
    in_logs={"where": "_writeback_orig_params|^pre_unshard$"},
    upstream=("open", "2026-12-26"),
)
BUG = bug(
    match="assign a gradient with dtype 'c10::BFloat16' to a tensor with dtype 'float'",
    where="_writeback_orig_params",
)
SILENT = bug(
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
        pytest.param(("eager",), id="fsdp1-mixed-compile-dynamo", marks=BUG),
        pytest.param(("inductor",), id="fsdp1-mixed-compile-inductor", marks=BUG),
        pytest.param(("eager", MIXED, 1), id="fsdp1-mixed-compile-dynamo-single", marks=SILENT),
        # The controls.
        pytest.param((None,), id="fsdp1-mixed-eager"),
        pytest.param(("eager", FP32), id="fsdp1-fp32-compile-dynamo"),
    ],
)
def test_accumulation(torchrun, recipe):
    assert_matches_reference(torchrun(train, *recipe, nproc=torchrun.nproc))
