"""https://github.com/huggingface/peft/issues/2681

It looks the weights up under names that still have FSDP1's wrapper in them.
"""

import pytest
import torch

from fixtures import available, models
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/peft#2681",
    about="Under FSDP1, peft cannot get the state dict of an adapter that trains whole modules or "
    "tokens too.",
    workaround="pass the unwrapped model, and the wrapped one's `state_dict()`.",
    needs="fsdp1 lora save",
    provided="with `modules_to_save`",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="peft>=0.15,<0.18",
    match=r"KeyError: .(\w+\.)*modules_to_save\.default\.weight",
    in_logs={
        "match": r"KeyError: .([\w.]+\.)?(modules_to_save|trainable_tokens_delta)\.\w",
        "where": "^peft/utils/(save_and_load|other)",
    },
    seen_on="cpu",
)


def train(with_head):
    also = ["lm_head"] if with_head else None
    config = available.need_lora_config()(target_modules=["q_proj"], modules_to_save=also)
    inner = models.llama(32, 32, 1)
    head = inner.lm_head.weight.detach().clone()
    model = available.need("get_peft_model", "peft")(inner, config)
    model = parallel.fsdp1(model, auto_wrap_policy=None)
    saved = available.need("get_peft_model_state_dict", "peft")(model)
    heads = [value for name, value in saved.items() if "lm_head" in name]
    assert len(saved) - len(heads) == 2 and bool(heads) == with_head
    assert all(torch.equal(value, head) for value in heads)


@pytest.mark.parametrize(
    "with_head",
    [
        pytest.param(True, id="fsdp1-eager-lora-head", marks=expect(BUG)),
        pytest.param(False, id="fsdp1-eager-lora"),
    ],
)
def test_the_state_dict(torchrun, with_head):
    torchrun(train, with_head, nproc=torchrun.nproc)
