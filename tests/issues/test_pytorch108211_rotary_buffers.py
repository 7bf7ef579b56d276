"""https://github.com/pytorch/pytorch/issues/108211

The buffers are views. FSDP1 casts them in place and leaves their base in fp32, which dynamo cannot
describe.
"""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecision

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import MIXED
from fixtures.reference import Reference
from fixtures.training import Training, compile_with
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#108211",
    about="Compiling a Llama under FSDP1 fails on rotary buffers that mixed precision has cast.",
    workaround="clone the buffers before wrapping the model.",
    needs="fsdp1 mixed compile model llama",
    provided="with `buffer_dtype`",
    upstream=("closed", "2026-12-26"),
    when="transformers>=4.34,<4.35",
    match=r"AssertionError: torch\.float32 != torch\.bfloat16",
    where="meta_utils",
    seen_on="cpu",
)


def train(backend):
    cast = models.llama(layers=1)
    for buffer in cast.buffers():
        buffer.data = buffer.bfloat16()
    policy = MixedPrecision(torch.bfloat16, torch.float32, buffer_dtype=torch.bfloat16)
    # One unit, or pytorch/pytorch#111317 follows.
    model = parallel.fsdp1(models.llama(layers=1), mixed_precision=policy, auto_wrap_policy=None)
    return Training(
        compile_with(model, backend), Reference(cast, MIXED), compiled=bool(backend)
    ).run()


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("eager", id="fsdp1-mixed-compile-dynamo", marks=expect(BUG)),
        pytest.param(None, id="fsdp1-mixed-eager"),
    ],
)
def test_cast_buffers(torchrun, backend):
    assert_matches_reference(torchrun(train, backend, nproc=torchrun.nproc))
