"""https://github.com/huggingface/peft/issues/2977

Switching sets `requires_grad` on each weight, and inside FSDP1's forward those are views.
"""

from functools import partial

import pytest
import torch
from torch import nn

from fixtures import available, models
from fixtures.gaps import assert_matches_reference
from fixtures.models import wiring
from fixtures.plans import parallel
from fixtures.training import Training
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/peft#2977",
    about="Under FSDP1, peft's adapters cannot be switched off inside a forward pass, as "
    "preference training does.",
    workaround="keep a separate reference model.",
    needs="fsdp1 lora",
    provided="if you disable the adapters inside forward",
    upstream=("fixed", "2026-12-26"),
    when="peft>=0.11,<0.19",
    match="you can only change requires_grad flags of leaf variables",
    in_logs={"where": "^(enable_adapters|set_adapter)$"},
    seen_on="cpu",
)


class Preferring(nn.Module):
    def __init__(self):
        super().__init__()
        config = available.need_lora_config()(target_modules=["first"], init_lora_weights=False)
        torch.manual_seed(0)
        self.inner = available.need("get_peft_model", "peft")(wiring.Pair(), config)

    def forward(self, hidden):
        with torch.no_grad(), self.inner.disable_adapter():
            plain = self.inner(hidden)
        return self.inner(hidden) - plain + hidden


def train(sharded):
    wrap = partial(parallel.fsdp1, auto_wrap_policy=None) if sharded else parallel.ddp
    return Training.of(models.around(Preferring()), wrap).run()


@pytest.mark.parametrize(
    "sharded",
    [
        pytest.param(True, id="fsdp1-eager-lora", marks=expect(BUG)),
        pytest.param(False, id="ddp-eager-lora"),
    ],
)
def test_a_pass_without_adapters(torchrun, sharded):
    assert_matches_reference(torchrun(train, sharded, nproc=torchrun.nproc))
