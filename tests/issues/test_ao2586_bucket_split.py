"""https://github.com/pytorch/ao/issues/2586

Dynamo's DDPOptimizer splits the graph at the buckets, and trips over float8 tensors that cross a
split. The reporter's toy layer passed because it fits in one bucket.
"""

import pytest
import torch

from fixtures import bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.precisions import BF16, FLOAT8
from fixtures.reference import Reference
from fixtures.training import Training, compile_with
from multirank.bugs.marker import expect

pytestmark = pytest.mark.acceptance

REPORT = bugs.SPLIT_IN_FLOAT8
BUG = [
    REPORT.but(when="torchao>=0.9,<0.13", match=r"RuntimeError: val\b"),
    # An older torchao fails first, on the same ingredients.
    REPORT.but(
        when="torchao>=0.4,<0.9",
        match=r"attempting to run aten\.add\.Tensor, this is not supported",
    ),
]


def train(backend, precision=FLOAT8, toy=False, fsdp=None, split_graph=True):
    torch._dynamo.config.optimize_ddp = split_graph
    model = precision.apply(models.linears(128, 128) if toy else models.llama(dim=512, layers=1))
    reference = Reference(model, precision)
    model = fsdp(model) if fsdp else parallel.ddp(model, bucket_cap_mb=1)
    model = compile_with(model, backend)
    return Training(model, reference, sharded=bool(fsdp), compiled=bool(backend)).run()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("aot_eager", {}, id="ddp-float8-compile-aot", marks=expect(*BUG)),
        # The report's own backend, on a nightly. On releases it passes, as in pytorch/ao#1308.
        pytest.param("eager", {}, id="ddp-float8-compile-dynamo"),
        # The report's controls.
        pytest.param(None, {}, id="ddp-float8-eager"),
        pytest.param("aot_eager", {"toy": True}, id="ddp-float8-compile-aot-toy"),
        pytest.param("aot_eager", {"precision": BF16}, id="ddp-bf16-compile-aot"),
        pytest.param("aot_eager", {"fsdp": parallel.fsdp1}, id="fsdp1-float8-compile-aot"),
        pytest.param("aot_eager", {"fsdp": parallel.fsdp2}, id="fsdp2-float8-compile-aot"),
        # A workaround, which gives up overlapping the all-reduce with backward.
        pytest.param("aot_eager", {"split_graph": False}, id="ddp-float8-compile-aot-unsplit"),
    ],
)
def test_model_across_buckets(torchrun, backend, options):
    assert_matches_reference(torchrun(train, backend, nproc=torchrun.nproc, **options))
