"""https://github.com/pytorch/pytorch/issues/172932

`from_local` and `to_local` disagree on the placement of a partial sum's gradient.
"""

import pytest

from fixtures import available, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#172932",
    about="Taking a partial sum out of its DTensor and putting it back silently changes its "
    "gradient.",
    workaround="give `to_local` replicated `grad_placements`.",
    needs="tp",
    provided="if a partial sum goes through `to_local` and `from_local`",
    upstream=("open", "2026-12-31", "a fix is proposed"),
    when="torch>=2.5,<2.11",
    mismatch={"step": 1, "kind": "gradient", "factor": (1.99, 2.01), "count": 3},
    seen_on="cpu",
)


def train(round_trip):
    def reduce(_, __, part):
        if round_trip:
            part = type(part).from_local(part.to_local(), part.device_mesh, part.placements)
        return part.full_tensor()

    def wrap(model):
        available.need_public("DTensor")
        rows = available.need("RowwiseParallel")(
            output_layouts=available.need("Partial")(), use_local_output=False
        )
        plan = {"first": available.need("ColwiseParallel")(), "second": rows}
        available.need("parallelize_module")(model.layers[1], parallel.mesh(), plan)
        model.layers[1].register_forward_hook(reduce)
        return model

    return Training.of(models.around(wiring.Pair()), wrap, split=Split()).run()


@pytest.mark.parametrize(
    "round_trip",
    [
        pytest.param(True, id="tp-eager-unwrapped", marks=expect(BUG)),
        pytest.param(False, id="tp-eager"),
    ],
)
def test_a_late_reduction(torchrun, round_trip):
    assert_matches_reference(torchrun(train, round_trip, nproc=2))
