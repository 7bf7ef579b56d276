"""https://github.com/huggingface/peft/issues/301

Trainer turns `find_unused_parameters` on for any model that is not transformers' own, checkpoints
or not.
"""

import pytest

from fixtures import available, models, trainer
from fixtures.gaps import assert_matches_reference
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/peft#301",
    about="Trainer with DDP fails on a peft model that recomputes its activations with reentrant "
    "checkpoints.",
    workaround="set `ddp_find_unused_parameters=False`, or `use_reentrant=False`.",
    needs="ddp trainer lora recompute",
    provided="with reentrant checkpoints",
    upstream=("closed", "2026-12-26"),
    when="transformers>=4.46",
    match="Expected to mark a variable ready only once",
    in_logs=[
        {"sure": False},
        {"match": r"lora_[AB]\S* has been marked as ready twice", "where": "utils/checkpoint"},
    ],
    seen_on="cpu",
)


def train(reentrant, folder):
    config = available.need_lora_config()(target_modules=["q_proj"], init_lora_weights=False)
    inner = models.llama(32, 32, 1)
    training = trainer.unwrapped(available.need("get_peft_model", "peft")(inner, config))
    inner.enable_input_require_grads()
    enable = (
        getattr(inner, "activation_checkpointing_enable", None)
        or inner.gradient_checkpointing_enable
    )
    enable({"use_reentrant": reentrant})
    return trainer.run(training, folder, trainer.EQUAL, **trainer.counting_all_ranks())


@pytest.mark.parametrize(
    "reentrant",
    [
        pytest.param(True, id="ddp-eager-trainer-lora-reentrant", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-trainer-lora"),
    ],
)
def test_recomputing(torchrun, reentrant, tmp_path):
    assert_matches_reference(torchrun(train, reentrant, tmp_path, nproc=torchrun.nproc))
