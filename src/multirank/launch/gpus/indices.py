"""Lets a script name more GPUs than there are: index `i` means GPU `i % count`.

A script takes LOCAL_RANK for its device, and often for its share of the data too. So where ranks
share GPUs, the variable stays true, and the functions that take a device fold its index. They are
replaced by name, as a TorchFunctionMode would hold for one thread and be traced by dynamo.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import _device_constructors

_PARAMETERS = ("device", "devices", "device_id", "device_ids", "output_device", "map_location")
_FILLINGS = ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "tensor")


def fold(kind: str, count: int) -> None:
    """From here on, in this process, for devices of this kind, such as `cuda`."""
    # Calling this fills its cache, from which `torch.set_default_device` knows the real ones.
    makers = [(torch, real.__name__) for real in _device_constructors()]
    makers += [(torch, f"{name}_like") for name in _FILLINGS]
    makers += [(torch.Tensor, f"new_{name}") for name in _FILLINGS]
    module = getattr(torch, kind)
    libraries = filter(None, [module, getattr(torch, "accelerator", None)])
    takers = [
        *((library, name) for library in libraries for name in dir(library) if name[0] != "_"),
        *((owner, "__init__") for owner in (DistributedDataParallel, FullyShardedDataParallel)),
        *((dist, name) for name in ("init_process_group", "new_group", "barrier")),
        *((torch, name) for name in ("load", "set_default_device")),
        (torch.random, "fork_rng"),
        (module.device, "__init__"),
    ]
    places: dict[tuple[Any, str], list[int]] = {maker: [] for maker in makers}
    places |= {(torch.Tensor, name): [1] for name in ("to", kind)}
    for owner, name in takers:
        if inspect.isfunction(real := getattr(owner, name)):
            parameters = enumerate(inspect.signature(real).parameters)
            if positions := [at for at, parameter in parameters if parameter in _PARAMETERS]:
                places[owner, name] = positions
    folded = functools.partial(_folded, kind, count)
    for (owner, name), positions in places.items():
        if real := getattr(owner, name, None):
            setattr(owner, name, _folding(real, positions, folded))


def _folding(
    real: Callable[..., Any], positions: Collection[int], folded: Callable[[Any], Any]
) -> Callable[..., Any]:
    @functools.wraps(real)
    def with_an_index_that_exists(*args: Any, **kwargs: Any) -> Any:
        given = [folded(value) if at in positions else value for at, value in enumerate(args)]
        named = {k: folded(value) if k in _PARAMETERS else value for k, value in kwargs.items()}
        return real(*given, **named)

    return with_an_index_that_exists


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
