"""https://github.com/huggingface/transformers/issues/39659

For a model that averages its own loss, it still divides by the full number.
"""

import pytest
from torch import nn

from fixtures import batches, bugs, models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#39659",
    about="Trainer silently makes an epoch's last step too small, if it has fewer micro-batches "
    "than the others.",
    workaround="make the number of batches a multiple of `gradient_accumulation_steps`.",
    also=["huggingface/transformers#38837"],
    needs="trainer accumulate",
    provided="with a model that averages its own loss",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="transformers>=4.53,<4.57",
    mismatch={"step": 3, "kind": "gradient", "factor": (0.499, 0.501)},
    seen_on="cpu",
)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.vocab = models.linears(32, 32, 32), 32

    def forward(self, input_ids, labels=None):
        logits = self.inner(input_ids)
        return logits if labels is None else {"loss": batches.cross_entropy(logits, labels)}


def train(accumulated, short, folder):
    epoch = trainer.Epoch(accumulated, short, prompt=0, shifted=False)
    return trainer.run(trainer.unwrapped(Averaging()), folder, epoch)


@pytest.mark.parametrize(
    ("accumulated", "short"),
    [
        pytest.param(
            2, True, id="ddp-eager-trainer-short", marks=expect(BUG, bugs.LAST_STEP_DROPPED)
        ),
        pytest.param(2, False, id="ddp-eager-trainer-full", marks=expect(bugs.UNDIVIDED_LOSS)),
        pytest.param(1, False, id="ddp-eager-trainer-single"),
    ],
)
def test_the_last_step(torchrun, accumulated, short, tmp_path):
    assert_matches_reference(torchrun(train, accumulated, short, tmp_path, nproc=torchrun.nproc))
