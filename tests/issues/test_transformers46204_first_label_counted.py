"""https://github.com/huggingface/transformers/issues/46204

It divides by a count that includes each sequence's first label, which is never predicted.
"""

import pytest

from fixtures import models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#46204",
    about="Trainer silently makes a causal model's loss and gradients too small.",
    workaround="set the first label of each sequence to -100.",
    needs="trainer",
    provided="if a sequence's first label counts",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="transformers>=4.46,<5.17",
    mismatch={"step": 1, "kind": "gradient", "factor": (0.968, 0.9695)},
    seen_on="cpu",
)


def train(prompt, folder):
    training = trainer.unwrapped(models.llama(32, 32, 1))
    epoch = trainer.Epoch(short=False, prompt=prompt)
    return trainer.run(training, folder, epoch, **trainer.counting_all_ranks())


@pytest.mark.parametrize(
    "prompt",
    [
        pytest.param(0, id="ddp-eager-trainer-unmasked", marks=expect(BUG)),
        pytest.param(1, id="ddp-eager-trainer-masked"),
    ],
)
def test_the_first_label(torchrun, prompt, tmp_path):
    assert_matches_reference(torchrun(train, prompt, tmp_path, nproc=torchrun.nproc))
