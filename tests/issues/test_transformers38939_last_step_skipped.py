"""https://github.com/huggingface/transformers/issues/38939

It counts batches from where it resumed, so it never sees that the epoch is ending.
"""

import pytest
import torch.distributed as dist

from fixtures import available, models, trainer
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/transformers#38939",
    about="After resuming within an epoch, Trainer silently skips that epoch's last step if it is "
    "a short one.",
    workaround="make the number of batches a multiple of `gradient_accumulation_steps`.",
    needs="trainer accumulate resume",
    upstream=("closed", "2026-12-26"),
    when="transformers>=4.53,<4.57",
    match="AssertionError: the resumed run took 2 of 3 steps",
    in_logs=[],
    seen_on="cpu",
)


def train(short, folder):
    def steps(checkpoint=None):
        settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
        arguments = trainer.arguments(folder / str(bool(checkpoint)), optim="sgd", **settings)
        data = trainer.Epoch(short=short).examples(32)
        run = available.need("Trainer", "transformers")(
            models.llama(32, 32, 1), arguments, None, data
        )
        run.train(checkpoint)
        dist.barrier()
        return run.state.global_step

    unbroken = steps()
    resumed = steps(str(folder / "False" / "checkpoint-1"))
    assert resumed == unbroken, f"the resumed run took {resumed} of {unbroken} steps"


@pytest.mark.parametrize(
    "short",
    [
        pytest.param(True, id="ddp-eager-trainer-resume-short", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-trainer-resume"),
    ],
)
def test_resuming_in_an_epoch(torchrun, short, tmp_path):
    torchrun(train, short, tmp_path, nproc=torchrun.nproc)
