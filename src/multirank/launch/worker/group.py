"""A rank's device and process group."""

from __future__ import annotations

import contextlib
import datetime
import os
from pathlib import Path

from multirank.base import current
from multirank.launch.gpus import placement
from multirank.launch.protocol import CallSpec

# The call's own timeout comes first. It can say where each rank is stuck, and waits for a debugger.
_PATIENCE = datetime.timedelta(days=7)
# Clipping gradients that were offloaded reduces a tensor on the CPU.
_BACKENDS = {"nccl": "cpu:gloo,cuda:nccl"}


def device_name(spec: CallSpec) -> str:
    return "cpu" if spec.device == "cpu" else f"{spec.device}:{_index(spec)}"


def _index(spec: CallSpec) -> int:
    return int(os.environ["LOCAL_RANK"]) % spec.gpus


def prepare(spec: CallSpec) -> None:
    """Before the caller's code is loaded. On the CPU with gloo, it imports no torch."""
    if spec.backend in ("gloo", "staged"):
        _let_senders_finish()
    if spec.device == placement.FAKE.device:
        from multirank.launch.gpus import fake

        fake.install()
    if spec.backend == "staged":
        from multirank.launch.gpus import staged

        staged.register(spec.device)
        staged.take_the_place_of_nccl()
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if spec.device == "cpu" or spec.gpus >= ranks:
        return
    if spec.task.script or spec.task.watch:
        from multirank.launch.gpus import indices

        indices.fold(spec.device, spec.gpus)
        indices.show(spec.device, ranks)
    else:  # a test runs on torch as it is, and accelerate and transformers take this for an index
        os.environ["LOCAL_RANK"] = str(_index(spec))


def _let_senders_finish() -> None:
    """A message wakes one of gloo's threads, which spins until the sender lets go of a lock.

    Where cores are few, Linux would put the sender aside for it, and a collective take three times
    as long. Under this policy, which later threads inherit, one that wakes waits for its turn.
    """
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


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
    backend = _BACKENDS.get(spec.backend, spec.backend)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=_PATIENCE
    )
    if spec.device == "cuda":
        # CUDA and NCCL start at their first use, which must not count against the call's timeout.
        first = torch.ones(1, device=current.device())
        dist.all_reduce(first)
        first.item()
