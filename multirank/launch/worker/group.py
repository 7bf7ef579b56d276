"""A rank's device and process group."""

from __future__ import annotations

import datetime
import os
from pathlib import Path

from multirank.launch import current
from multirank.launch.protocol import CallSpec

# The call's own timeout comes first. It can say where each rank is stuck, and waits for a debugger.
_PATIENCE = datetime.timedelta(days=7)
# Clipping gradients that were offloaded reduces a tensor on the CPU.
_BACKENDS = {"nccl": "cpu:gloo,cuda:nccl"}


def device_name(spec: CallSpec) -> str:
    if spec.device == "cpu":
        return "cpu"
    return f"cuda:{int(os.environ['LOCAL_RANK']) % spec.gpus}"


def join(spec: CallSpec, store_file: Path) -> None:
    import torch
    import torch.distributed as dist

    if spec.device == "cuda":
        torch.cuda.set_device(current.device())
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if spec.backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        store = FakeStore()
    elif spec.on_nodes:
        store = None  # torchrun's own
    else:
        store = dist.FileStore(str(store_file), world_size)  # a TCPStore would listen everywhere
        store.set_timeout(_PATIENCE)
    _register(spec)
    backend = _BACKENDS.get(spec.backend, spec.backend)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=_PATIENCE
    )
    if spec.device == "cuda":
        # CUDA and NCCL start at their first use, which must not count against the call's timeout.
        first = torch.ones(1, device=current.device())
        dist.all_reduce(first)
        first.item()


def prepare_for_a_script(spec: CallSpec) -> None:
    """A script joins a group of its own, and takes the GPU that its local rank names."""
    if spec.device == "cuda" and spec.gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % spec.gpus)
    _register(spec)


def _register(spec: CallSpec) -> None:
    if spec.backend == "staged":
        from multirank.launch.gpus import staged

        staged.register(spec.device)
        staged.take_the_place_of_nccl()
