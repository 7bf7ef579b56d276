"""A rank's device and process group."""

from __future__ import annotations

import datetime
import os
import sys
from pathlib import Path

from multirank.launch import current
from multirank.launch.channel import Message


def device_name(spec: Message) -> str:
    if spec["device"] == "cpu":
        return "cpu"
    return f"cuda:{int(os.environ['LOCAL_RANK']) % spec['gpu_count']}"


def forget_gpu_count() -> None:
    """Old releases cache the count, and the parent could see more GPUs than this rank leased."""
    if "torch" in sys.modules:
        getattr(sys.modules["torch"].cuda.device_count, "cache_clear", lambda: None)()


def join(spec: Message, store_file: Path) -> None:
    import torch
    import torch.distributed as dist

    if spec["device"] == "cuda":
        torch.cuda.set_device(current.device())
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Longer than our own timeouts, which can say where each rank is stuck.
    patience = datetime.timedelta(seconds=spec["patience"])
    if spec["backend"] == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        store = FakeStore()
    elif spec["on_nodes"]:
        store = None  # torchrun's own
    else:
        store = dist.FileStore(str(store_file), world_size)  # a TCPStore would listen everywhere
        store.set_timeout(patience)
    dist.init_process_group(
        spec["backend"], store=store, rank=rank, world_size=world_size, timeout=patience
    )
