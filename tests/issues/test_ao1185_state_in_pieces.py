"""https://github.com/pytorch/ao/issues/1185

FSDP1 joins the ranks' pieces of each moment with operators that the quantized state lacks. With
flat parameters it needs another one first, which is axolotl-ai-cloud/axolotl#2744.
"""

import pytest

from fixtures import available, bugs, models
from fixtures.gaps import assert_matches_reference
from fixtures.plans import parallel
from fixtures.plans.optimizers import ADAMW, ADAMW_8BIT
from fixtures.training import Training
from multirank.bugs.marker import expect

BUG, FLAT = bugs.STATE_IN_PIECES, bugs.STATE_IN_FLAT_PIECES
IN_OLDER_WORDS = BUG.but(
    when="torchao>=0.4,<0.5",
    match=r"OptimState8bit dispatch: .* unimplemented operator/function: aten\.(cat|new_zeros)\.",
)


def train(optimizer, flat, folder):
    def wrap(model):
        return parallel.fsdp1(model, use_orig_params=not flat)

    available.need("AdamW8bit")
    training = Training.of(models.linears(128, 64), wrap, optimizer=optimizer)
    return training.run_resumed(wrap(models.linears(128, 64, seed=1)), folder)


@pytest.mark.parametrize(
    ("optimizer", "flat"),
    [
        pytest.param(
            ADAMW_8BIT, False, id="fsdp1-eager-adamw8bit", marks=expect(BUG, IN_OLDER_WORDS)
        ),
        pytest.param(
            ADAMW_8BIT, True, id="fsdp1-flat-eager-adamw8bit", marks=expect(FLAT, IN_OLDER_WORDS)
        ),
        pytest.param(ADAMW, False, id="fsdp1-eager-adamw"),
        pytest.param(ADAMW, True, id="fsdp1-flat-eager-adamw"),
    ],
)
def test_saving(torchrun, optimizer, flat, tmp_path):
    # On more ranks, the shards are too small to be quantized.
    assert_matches_reference(torchrun(train, optimizer, flat, tmp_path, nproc=2))
