"""https://github.com/pytorch/pytorch/issues/132644

gloo gives a request for each message of a batch. The schedule keeps only the last, and the others
are cancelled.
"""

import pytest

from fixtures import models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import pipeline
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "pytorch/pytorch#132644",
    about="On gloo, a pipeline's 1F1B schedule hangs.",
    workaround="use GPipe, with one tensor between stages.",
    needs="pipeline 1f1b",
    provided="on gloo",
    upstream=("closed", "2026-12-26"),
    when="torch>=2.6,<2.8",
    match=r"(?s)timed out.*pipelining/schedules\.py",
    device="cpu",
    in_logs=[],
    seen_on="cpu",
)


def train(kind):
    return pipeline.training(models.linears(32, 32, 32), kind=kind, as_it_is=True).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("Schedule1F1B", id="pipeline-1f1b-eager", marks=expect(BUG)),
        pytest.param("ScheduleGPipe", id="pipeline-gpipe-eager"),
    ],
)
def test_a_schedule(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=2, timeout=20))
