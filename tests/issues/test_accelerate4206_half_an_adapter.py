"""https://github.com/huggingface/accelerate/issues/4206

The adapter's tensors are never gathered. Trainer always saves a peft model in this way.
"""

import inspect
import types

import pytest
import torch
import torch.distributed as dist

from fixtures import available, loaders, models, shards
from fixtures.plans import parallel
from multirank.bugs.marker import Bug, expect

BUG = Bug(
    "huggingface/accelerate#4206",
    about="Saving only the LoRA adapter of an FSDP2 model silently stores just the first rank's "
    "rows.",
    workaround='use `state_dict_type="SHARDED_STATE_DICT"`.',
    needs="fsdp2 lora save",
    provided="through accelerate",
    upstream=("fixed", "2026-12-26", "a pull request"),
    when="accelerate>=1.8,<1.16",
    match="AssertionError: 4 of 8 rows of the adapter were saved",
    in_logs=[],
    seen_on="cpu",
)


def train(adapter_only, folder):
    loaders.accelerator()
    kind = available.need("FullyShardedDataParallelPlugin", "accelerate.utils")
    available.need_argument(kind, "fsdp_version")
    if "FSDP2 only supports SHARDED_STATE_DICT" in inspect.getsource(kind):
        pytest.skip("this accelerate refuses a full state dict under FSDP2")
    plugin = kind(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    config = available.need_lora_config()(r=8, target_modules=["q_proj"])
    model = available.need("get_peft_model", "peft")(inner := models.llama(32, 32, 1), config)
    parallel.fsdp2(model, units=models.blocks(inner))
    # Without a GPU, a real Accelerator turns FSDP off.
    rank = dist.get_rank()
    job = types.SimpleNamespace(
        num_processes=2, process_index=rank, is_main_process=rank == 0, is_fsdp2=True
    )
    save = available.need("save_fsdp_model", "accelerate.utils")
    save(plugin, job, model, folder, adapter_only=adapter_only)
    dist.barrier()
    saved = torch.load(folder / "pytorch_model_fsdp.bin", weights_only=False)
    (rows,) = (len(shards.local(value)) for name, value in saved.items() if "lora_A" in name)
    assert rows == 8, f"{rows} of 8 rows of the adapter were saved"


@pytest.mark.parametrize(
    "adapter_only",
    [
        pytest.param(True, id="fsdp2-eager-lora-adapter", marks=expect(BUG)),
        pytest.param(False, id="fsdp2-eager-lora-whole"),
    ],
)
def test_saving(torchrun, adapter_only, tmp_path):
    torchrun(train, adapter_only, tmp_path, nproc=2)
