"""https://github.com/huggingface/transformers/issues/47688

The model's forward takes `**kwargs`, so Trainer leaves the dividing to it, and the head drops the
count.
"""

import dataclasses

import pytest

import multirank
from fixtures import available, bugs, models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#47688",
    about="Trainer silently multiplies the gradients of a classifier by its micro-batches and "
    "ranks.",
    workaround="set `model.accepts_loss_kwargs = False` before you make the Trainer.",
    needs="trainer",
    provided="with a classification head",
    upstream=("open", "2026-12-26"),
    when="transformers>=4.57",
    mismatch={"step": 1, "kind": "gradient", "factor": lambda n: (1.99 * n, 2.01 * n)},
    seen_on="cpu",
)


def train(told, accumulated, folder):
    config = models.llama(32, 32, 1).config
    config.num_labels, config.classifier_dropout = 32, 0.0
    model = available.need("LlamaForTokenClassification", "transformers")(config)
    model.vocab = 32
    if told:
        model.accepts_loss_kwargs = False
    epoch = dataclasses.replace(trainer.EQUAL, accumulated=accumulated, shifted=False)
    training = trainer.unwrapped(model.to(multirank.device()))
    return trainer.run(training, folder, epoch, **trainer.counting_all_ranks())


@pytest.mark.parametrize(
    ("told", "accumulated"),
    [
        pytest.param(False, 2, id="ddp-eager-trainer", marks=expect(BUG, bugs.UNDIVIDED_LOSS)),
        pytest.param(True, 2, id="ddp-eager-trainer-told", marks=expect(bugs.UNDIVIDED_LOSS)),
        pytest.param(True, 1, id="ddp-eager-trainer-told-single"),
    ],
)
def test_a_classifier(torchrun, told, accumulated, tmp_path):
    assert_matches_reference(torchrun(train, told, accumulated, tmp_path, nproc=torchrun.nproc))
