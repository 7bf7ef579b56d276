"""https://github.com/huggingface/transformers/issues/46731

The smoothed loss is a mean over one micro-batch, and is taken for a share of the whole step's.
"""

import pytest
from torch import nn

from fixtures import models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#46731",
    about="With label smoothing, Trainer silently adds up the micro-batches that it should "
    "average.",
    workaround="set `model.accepts_loss_kwargs = False` before you make the Trainer.",
    needs="trainer accumulate",
    provided="with label smoothing",
    upstream=("fixed", "2026-12-26"),
    when="transformers>=4.46,<5.17",
    mismatch={"step": 1, "kind": "gradient", "factor": lambda n: (1.99 * n, 2.01 * n)},
    seen_on="cpu",
)


def train(smoothing, folder):
    def loss(model, batch):
        logits = model(batch.inputs).logits.flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch.targets, label_smoothing=smoothing)

    training, counting = (
        trainer.unwrapped(models.llama(32, 32, 1), loss),
        trainer.counting_all_ranks(),
    )
    return trainer.run(
        training, folder, trainer.EQUAL, label_smoothing_factor=smoothing, **counting
    )


@pytest.mark.parametrize(
    "smoothing",
    [
        pytest.param(0.1, id="ddp-eager-trainer-smoothed", marks=expect(BUG)),
        pytest.param(0.0, id="ddp-eager-trainer"),
    ],
)
def test_accumulation(torchrun, smoothing, tmp_path):
    assert_matches_reference(torchrun(train, smoothing, tmp_path, nproc=torchrun.nproc))
