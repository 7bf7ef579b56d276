"""Lets a script name more GPUs than there are: index `i` means GPU `i % count`.

A script takes LOCAL_RANK for its device, and often for its share of the data too. So where ranks
share GPUs, the variable stays true, and the functions that take a device fold its index.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from multirank.standins import asking, devices


def fold(kind: str, count: int) -> None:
    """From here on, in this process, for devices of this kind, such as `cuda`."""
    module, libraries = getattr(torch, kind), _libraries(kind)
    takers = [
        *((library, name) for library in libraries for name in dir(library) if name[0] != "_"),
        *((owner, "__init__") for owner in (DistributedDataParallel, FullyShardedDataParallel)),
        *((dist, name) for name in ("init_process_group", "new_group", "barrier")),
        (torch.random, "fork_rng"),
        (module.device, "__init__"),
    ]
    devices.redirect(functools.partial(_folded, kind, count), takers, ["to", kind])


def show(kind: str, count: int) -> None:
    """Scripts start as many ranks as they count GPUs, or stop if there are too few."""
    for library in _libraries(kind):
        asking.show(library, "device_count", lambda: count)


def _libraries(kind: str) -> list[Any]:
    return [getattr(torch, name) for name in (kind, "accelerator") if hasattr(torch, name)]


def _folded(kind: str, count: int, value: Any) -> Any:
    if type(value) is int and value >= 0:
        return value % count
    if isinstance(value, list | tuple):
        return [_folded(kind, count, each) for each in value]
    if isinstance(value, dict):  # a map_location
        return {source: _folded(kind, count, target) for source, target in value.items()}
    if isinstance(value, str) and value.startswith(f"{kind}:"):
        return f"{kind}:{torch.device(value).index % count}"
    if isinstance(value, torch.device) and value.type == kind and value.index:
        return torch.device(kind, value.index % count)
    return value
