"""What is sent to a GPU, or over NCCL, goes to the CPU and over gloo."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, pipelining
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel

from multirank.standins import devices

_CPU = torch.device("cpu")
_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def to_the_cpu(on_use: Callable[[], None]) -> None:
    def on_cpu(value: Any) -> Any:
        if type(value) is bool:  # pin_memory
            return False
        if isinstance(value, list | tuple):
            return [on_cpu(each) for each in value]
        if isinstance(value, dict):  # a map_location
            return {source: on_cpu(target) for source, target in value.items()}
        is_named = isinstance(value, str) and value.startswith("cuda")
        if (
            is_named
            or type(value) is int
            or (isinstance(value, torch.device) and value.type == "cuda")
        ):
            if not torch.compiler.is_compiling():
                on_use()
            return "cpu" if is_named else _CPU
        return value

    takers = [
        *(
            (owner, "__init__")
            for owner in (torch.autocast, torch.amp.GradScaler, ShardedGradScaler)
        ),
        *((owner, "__init__") for owner in (FullyShardedDataParallel, device_mesh.DeviceMesh)),
        *((owner, "init_device_mesh") for owner in (device_mesh, dist)),
        *((torch.amp, name) for name in ("custom_fwd", "custom_bwd")),
        (pipelining.PipelineStage, "__init__"),
        (torch.nn.Module, "to_empty"),
    ]
    devices.redirect(on_cpu, takers, ["to"], also=["device_type", "pin_memory"])
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to("cuda")
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    torch.Tensor.is_pinned = lambda tensor, device=None: True
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.UntypedStorage.cuda = torch.TypedStorage.cuda = lambda storage, *_, **__: storage
    torch.Tensor.type = _without_cuda(torch.Tensor.type)
    torch.Generator = _generator(on_cpu)
    for kind in _KINDS:
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    torch.serialization.register_package(19, lambda _: None, _restored)
    with contextlib.suppress(ImportError):
        for home in map(importlib.import_module, ("safetensors.torch", "safetensors")):
            vars(home)["safe_open"] = _opening(home.safe_open)

    def over_gloo(backend: Any) -> Any:
        if "nccl" not in str(backend).lower():
            return backend or None
        on_use()
        return "gloo"

    unset = dict.fromkeys(("device_id", "device_ids", "output_device", "pg_options"), _nothing)
    for name in ("init_process_group", "new_group", "barrier"):
        changed = _with(getattr(dist, name), unset | {"backend": over_gloo})
        setattr(dist, name, changed)
        setattr(dist.distributed_c10d, name, changed)
    DistributedDataParallel.__init__ = _with(DistributedDataParallel.__init__, unset)
    forking = {"devices": lambda _: [], "device_type": lambda _: "cuda"}
    torch.random.fork_rng = _with(torch.random.fork_rng, forking)


def _nothing(_: Any) -> None:
    return None


def _with(real: Callable[..., Any], changes: Mapping[str, Callable[[Any], Any]]) -> Any:
    signature = inspect.signature(real)

    @functools.wraps(real)
    def without_a_gpu(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name in bound.arguments.keys() & changes.keys():
            bound.arguments[name] = changes[name](bound.arguments[name])
        return real(*bound.args, **bound.kwargs)

    return without_a_gpu


def _without_cuda(real: Callable[..., Any]) -> Callable[..., Any]:
    def of_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        kinds = [each.replace("cuda.", "") if isinstance(each, str) else each for each in args]
        return real(tensor, *kinds, **kwargs)

    return of_type


def _restored(storage: Any, location: str) -> Any:
    """Of a checkpoint that was saved from a GPU."""
    return storage if location.startswith("cuda") else None


def _opening(real: Any) -> Any:
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        return real(filename, framework, "cpu", **options)

    return safe_open


def _generator(on_cpu: Callable[[Any], Any]) -> type:
    real = torch.Generator

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    class Generator(real, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real(on_cpu(device))

    return Generator
