"""https://github.com/huggingface/transformers/issues/39395

Each rank divides its loss by its own number of labels, and DDP then averages the ranks.
"""

import pytest

from fixtures import models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#39395",
    about="By default, Trainer silently gives more weight to the tokens of a rank that has fewer "
    "of them.",
    workaround="set `average_tokens_across_devices=True`.",
    needs="ddp trainer",
    provided="with unequal numbers of labels",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="transformers>=4.46,<4.57",
    mismatch={"step": 1, "kind": "gradient", "size": (0.01, 0.6), "factor": (0.9, 1.1)},
    seen_on="cpu",
)


def train(asked, folder):
    counting = trainer.counting_all_ranks()
    training, epoch = trainer.unwrapped(models.llama(32, 32, 1)), trainer.Epoch(short=False)
    return trainer.run(training, folder, epoch, **counting if asked else {})


@pytest.mark.parametrize(
    "asked",
    [
        pytest.param(False, id="ddp-eager-trainer-default", marks=expect(BUG)),
        pytest.param(True, id="ddp-eager-trainer-counted"),
    ],
)
def test_unequal_labels(torchrun, asked, tmp_path):
    assert_matches_reference(torchrun(train, asked, tmp_path, nproc=torchrun.nproc))
