"""Holds `preflight`'s memory estimates against a real step on this machine's GPU, of 80 GB.

    python -m benchmark.peaks [ROW...]

The GPU plays the first rank of each job, over torch's fake process group. The job is written out
here with torch and transformers alone, so it shares no code with the estimate.
"""

from __future__ import annotations

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmark.memory import MODELS, estimate

_CONFIGS: dict[str, dict[str, Any]] = {
    "Llama 3.1 8B": MODELS["8B"],
    "Llama 3.1 70B": MODELS["70B"],
    "Gemma 2 2B": {"model_type": "gemma2"},
    "GPT-2": {"model_type": "gpt2"},
}
# The model, recipe, ranks, batch and length.
ROWS = [
    ("Llama 3.1 70B", "fsdp2-mixed-recompute", 512, 1, 8192),
    ("Llama 3.1 8B", "fsdp2-mixed-recompute", 8, 1, 8192),
    ("Llama 3.1 8B", "fsdp2-mixed", 64, 1, 2048),
    ("Llama 3.1 8B", "fsdp2-bf16-recompute", 4, 1, 512),
    ("Gemma 2 2B", "fsdp2-mixed-recompute", 8, 2, 2048),
    ("GPT-2", "ddp-fp32", 8, 8, 1024),
]


def measure(config: dict[str, Any], recipe: str, ranks: int, *shape: int) -> tuple[float, float]:
    """The most GiB that tensors took in the second step, and that the allocator had reserved."""
    import torch
    import transformers
    from torch.distributed import fsdp
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    words = recipe.split("-")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with torch.device("meta" if "fsdp2" in words else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config, use_cache=False),
            dtype=torch.bfloat16 if "bf16" in words else torch.float32,
        )
    if "recompute" in words:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "fsdp2" in words:
        mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (ranks,))
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        options = {"mp_policy": policy} if "mixed" in words else {}
        for unit in (*model.model.layers, model):
            fsdp.fully_shard(unit, mesh=mesh, **options)
        model.to_empty(device="cuda")
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, noop_hook)  # the fake group returns no bucket
    optimizer = torch.optim.AdamW(model.parameters())
    for size in ((1, 16), shape):  # the first step only makes the optimizer's state
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        tokens = torch.zeros(size, dtype=torch.long, device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


def main() -> None:
    print("| model | job | ranks | batch x length | in tensors | reserved | estimate |")
    for number in map(int, sys.argv[1:]) if sys.argv[1:] else range(len(ROWS)):
        model, recipe, ranks, batch, length = ROWS[number]
        job = _CONFIGS[model], recipe, ranks, batch, length
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit(measure, *job)
            estimated = estimate(*job)
            figures = " | ".join(f"{size:.1f}" for size in (*measured.result(), estimated))
        print(f"| {model} | {recipe} | {ranks} | {batch} x {length} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
