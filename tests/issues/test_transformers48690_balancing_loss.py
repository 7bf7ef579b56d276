"""https://github.com/huggingface/transformers/issues/48690

It scales the whole loss to undo DDP's averaging, though only the cross-entropy was divided by all
ranks' labels.
"""

import dataclasses

import pytest

from fixtures import batches, trainer
from fixtures.gaps import assert_matches_reference
from fixtures.models import pretrained
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#48690",
    about="On several ranks, Trainer silently multiplies the load-balancing loss of a mixture of "
    "experts by their number.",
    workaround="divide `router_aux_loss_coef` by the number of ranks.",
    needs="ddp trainer moe",
    provided="with a load-balancing loss",
    upstream=("open", "2026-12-26"),
    when="transformers>=4.46",
    mismatch={
        "step": 1,
        "kind": "gradient",
        "tensor": r"model\.embed_tokens\.weight",
        "size": lambda ranks: (1e-3, ranks - 1),  # the most, if that loss were the whole
    },
    seen_on="cpu",
)


def train(weight, folder):
    def loss(model, batch):
        result = model(batch.inputs)
        return batches.cross_entropy(result, batch.targets) + weight * result.aux_loss

    counting, config = trainer.counting_all_ranks(), pretrained.small_config("mixtral")
    config.output_router_logits, config.router_aux_loss_coef = True, weight
    training = trainer.unwrapped(pretrained.build(config), loss)
    return trainer.run(
        training, folder, dataclasses.replace(trainer.EQUAL, accumulated=1), **counting
    )


@pytest.mark.parametrize(
    "weight",
    [
        pytest.param(1.0, id="ddp-eager-trainer-moe-balanced", marks=expect(BUG)),
        pytest.param(0.0, id="ddp-eager-trainer-moe"),
    ],
)
def test_the_router(torchrun, weight, tmp_path):
    assert_matches_reference(torchrun(train, weight, tmp_path, nproc=torchrun.nproc))
