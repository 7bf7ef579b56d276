"""https://github.com/pytorch/pytorch/issues/180952

The pass for the weights starts from both uses at once. The later one's gradient flows on to the
earlier one, which has had it already.
"""

from functools import partial

import pytest

from fixtures import models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel, pipeline
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#180952",
    about="A zero-bubble pipeline silently counts part of a gradient twice, for a layer that a "
    "stage uses twice.",
    workaround="use a schedule that does not split backward, such as interleaved 1F1B.",
    needs="pipeline",
    provided="with a zero-bubble schedule and a layer that runs twice",
    upstream=("open", "2026-12-31", "a fix is proposed"),
    when="torch>=2.7,<2.13",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"layers\.1\.first\.weight",
        "factor": (1.4, 1.55),
        "count": 1,
    },
    seen_on="cpu",
)


class Twice(wiring.Pair):
    def forward(self, hidden):
        return super().forward(self.first(hidden))


def train(kind):
    mesh = parallel.mesh()
    wrap = partial(pipeline.keep_stage, mesh=mesh)
    loop = pipeline.Listed(2, mesh=mesh, kind=kind)
    return Training.of(models.around(Twice()), wrap, split=Split(), loop=loop).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            "ScheduleInterleavedZeroBubble", id="pipeline-eager-zerobubble", marks=expect(BUG)
        ),
        pytest.param("ScheduleInterleaved1F1B", id="pipeline-eager-interleaved"),
    ],
)
def test_a_shared_weight(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=2))
