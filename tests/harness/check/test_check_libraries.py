"""`check` follows transformers' Trainer, accelerate and peft."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from fixtures import models
from multirank import Mismatch, NotChecked

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("transformers", "accelerate", "peft"))),
    reason="needs transformers, accelerate and peft",
)


def examples(padded=False):
    tokens = torch.randint(128, (64, 16), generator=torch.Generator().manual_seed(0))
    labels = tokens.clone()
    for number, row in enumerate(labels if padded else ()):
        row[: number % 11] = -100
    return [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]


def with_trainer(folder, lora=False, padded=False, **options):
    import peft
    import transformers

    model = models.llama(64, layers=1)
    if lora:
        config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, config)
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=2, report_to=[], **options
    )
    transformers.Trainer(model, arguments, train_dataset=examples(padded)).train()


def with_accelerate(padded=False):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model = models.llama(64, layers=1)
    data = torch.utils.data.DataLoader(examples(padded), batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    assert accelerator.num_processes == dist.get_world_size()
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def test_trainer_with_lora_and_dropout(on_cpu, tmp_path):
    checked = on_cpu.check(with_trainer, tmp_path, lora=True, gradient_accumulation_steps=2)
    assert checked.wrappers == ["DDP"]
    assert {"dropout", "clipping", "AdamW"} <= set(checked.features)


@pytest.mark.slow
def test_trainer_that_runs_ddp_where_fsdp_was_asked_for_is_no_match(on_cpu, tmp_path):
    with pytest.raises((Mismatch, NotChecked), match=r"ran under DDP|needs CUDA"):
        on_cpu.check(with_trainer, tmp_path, fsdp="full_shard")


@pytest.mark.slow
def test_trainer_must_count_the_tokens_of_all_ranks(on_cpu, tmp_path):
    on_cpu.check(with_trainer, tmp_path, padded=True, average_tokens_across_devices=True)
    with pytest.raises(Mismatch, match="a mean of means"):
        on_cpu.check(with_trainer, tmp_path, padded=True, average_tokens_across_devices=False)


@pytest.mark.slow
def test_accelerate(on_cpu):
    assert {"bfloat16", "clipping"} <= set(on_cpu.check(with_accelerate).features)
    with pytest.raises(Mismatch, match="a mean of means"):
        on_cpu.check(with_accelerate, padded=True)
