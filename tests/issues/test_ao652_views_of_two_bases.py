"""https://github.com/pytorch/ao/issues/652

A parameter's local tensor is a view of a 2-D base, and its gradient's of a 1-D base. Dynamo
describes both with the parameter's number of dimensions. The report met it in AdamW8bit, which
compiles its own step, on nightlies; no release of torchao that imports on torch 2.5 shows it.
"""

import pytest

from fixtures import bugs, models, widths
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.reference import Reference
from fixtures.training import Training
from multirank.bugs.marker import expect

pytestmark = pytest.mark.acceptance

ON_EVEN, ON_UNEVEN = bugs.TWO_BASES_ON_EVEN, bugs.TWO_BASES_ON_UNEVEN


def train(spare_rows, backend, optimizer=ADAMW, fsdp=True):
    rows = widths.for_each_rank(64)
    model = models.linears(128, rows, rows + spare_rows)
    reference = Reference(model)
    model = parallel.fsdp2(model) if fsdp else parallel.ddp(model)
    return Training(model, reference, optimizer, step_backend=backend, sharded=fsdp).run()


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param((0, "aot_eager"), id="fsdp2-compile-aot-even", marks=expect(ON_EVEN)),
        pytest.param((1, "aot_eager"), id="fsdp2-compile-aot-uneven", marks=expect(ON_UNEVEN)),
        pytest.param((1, "inductor"), id="fsdp2-compile-inductor-uneven", marks=expect(ON_UNEVEN)),
        pytest.param((0, None, ADAMW_8BIT), id="fsdp2-eager-adamw8bit-even"),
        # The controls: a step that is not compiled, and parameters that are not sharded.
        pytest.param((1, None), id="fsdp2-eager-uneven"),
        pytest.param((1, "aot_eager", ADAMW, False), id="ddp-compile-aot"),
    ],
)
def test_optimizer_step(torchrun, recipe):
    assert_matches_reference(torchrun(train, *recipe, nproc=torchrun.nproc))
