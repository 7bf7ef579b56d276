"""https://github.com/pytorch/ao/issues/1217

The report is in the review of the change that let this state be saved at all. Its scales belong to
runs of consecutive numbers, so torchao cuts it only between rows.
"""

import pytest

from fixtures import available, bugs, models
from fixtures.batches import Split
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG = bugs.STATE_CUT_BY_COLUMNS
EARLIER = bugs.TENSOR_RATE


def train(style, optimizer, folder):
    def split(model):
        whole = available.need("Replicate")()
        plan = available.need(style)(input_layouts=whole, output_layouts=whole)
        available.need("parallelize_module")(model.layers[0], parallel.mesh(), plan)
        return model

    available.need_public("DTensor")
    options = {"optimizer": optimizer, "quantized": True}
    Training.of(models.linears(512, 16), parallel.fsdp2, **options).run_and_save(folder)
    fresh = models.linears(512, 16, seed=1)
    return Training.of(fresh, split, split=Split(), **options).load_and_run(folder)


@pytest.mark.parametrize(
    ("style", "optimizer"),
    [
        pytest.param(
            "RowwiseParallel",
            ADAMW_8BIT,
            id="fsdp2-tp-eager-adamw8bit-inputs",
            marks=expect(BUG, EARLIER),
        ),
        pytest.param(
            "ColwiseParallel",
            ADAMW_8BIT,
            id="fsdp2-tp-eager-adamw8bit-outputs",
            marks=expect(EARLIER),
        ),
        pytest.param("RowwiseParallel", ADAMW, id="fsdp2-tp-eager-adamw-inputs"),
    ],
)
def test_another_layout(torchrun, style, optimizer, tmp_path):
    assert_matches_reference(torchrun(train, style, optimizer, tmp_path, nproc=2))
