"""https://github.com/pytorch/pytorch/pull/143599

The pass for the weights starts from the node of a stage's last block, after the stage's result has
been detached. The refusal that was added misses blocks compiled in place.
"""

import pytest

import multirank
from fixtures import models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel, pipeline
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

REPORT = Bug(
    "pytorch/pytorch#143599",
    about="A zero-bubble pipeline fails in backward on a stage with compiled blocks.",
    workaround="use a schedule that does not split backward, such as interleaved 1F1B.",
    also=["pytorch/pytorch#161904"],
    needs="pipeline compile block",
    provided="with a zero-bubble schedule",
    upstream=("closed", "2026-12-31", "a refusal was added"),
    seen_on="cpu",
)
BUG = REPORT.but(when="torch>=2.7,<2.8", match="SIGSEGV", where="stage_backward_weight")
# In place of that crash, a compiled block's node refuses to be read.
REFUSED = REPORT.but(
    when="torch>=2.8,<2.12",
    match="Attribute '_input_metadata' is invalid for this instance",
    where="^stage_backward_weight$",
)
# Later releases stop in the pass before it, which asks to keep the compiled graph.
LATER = REPORT.but(
    when="torch>=2.12",
    match="compiled with non-empty donated buffers",
    where="^stage_backward_input$",
    in_logs={"hints": False},
)


def train(kind):
    def wrap(model):
        for block in model.layers[1::2]:
            block.compile(backend="aot_eager")
        return pipeline.keep_stage(model, mesh)

    mesh = parallel.mesh()
    model = models.around(wiring.Pair())
    model.layers.append(wiring.Pair().to(multirank.device()))
    loop = pipeline.Listed(2, mesh=mesh, kind=kind)
    return Training.of(model, wrap, split=Split(), loop=loop, compiled=True).run()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(
            "ScheduleInterleavedZeroBubble",
            id="pipeline-compile-aot-zerobubble",
            marks=expect(BUG, REFUSED, LATER),
        ),
        pytest.param("ScheduleInterleaved1F1B", id="pipeline-compile-aot-interleaved"),
    ],
)
def test_blocks_in_two_passes(torchrun, kind):
    assert_matches_reference(torchrun(train, kind, nproc=2))
