"""What FSDP wants of a device: streams and events, which here do nothing, and pinned memory."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.fsdp

import multirank
from multirank.standins import active

_NAME = "streams and events"
_FSDP2 = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = _nothing


class Stream(Event):
    def record_event(self, event: Any = None) -> Event:
        return Event()

    wait_stream = wait_event = Event._nothing


_PLUMBING: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "current_stream": lambda device=None: Stream(),
    "stream": lambda stream: contextlib.nullcontext(),
}


class _Overlay:
    """A module as one other module sees it: some names replaced, the rest as they are."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def for_fsdp() -> None:
    """Both FSDPs ask `torch.cpu` for streams, which gained them a method at a time."""
    if multirank.device().type == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        active.note(_NAME)
        vars(torch.cpu).update(_PLUMBING, current_device=lambda: "cpu")


def _for_offload() -> None:
    """FSDP1 waits for its stream, as gradients are on their way to the host."""
    for_fsdp()
    if not hasattr(torch.cpu.Stream, "synchronize"):
        active.note(_NAME)
        torch.cpu.Stream.synchronize = Stream.synchronize


@functools.cache
def for_fsdp1() -> None:
    """Early FSDP1 calls CUDA by name as it gathers the optimizer's state."""
    for_fsdp()
    module = sys.modules["torch.distributed.fsdp._optim_utils"]
    if multirank.device().type == "cpu" and "torch.cuda.synchronize()" in inspect.getsource(module):
        active.note(_NAME)
        cuda = _Overlay(torch.cuda, synchronize=lambda: None, memory_summary=lambda: "")
        vars(module)["torch"] = _Overlay(torch, cuda=cuda)


def for_fsdp2() -> None:
    """Early FSDP2 leant on CUDA in more ways. Its own modules alone see another `torch`."""
    for_fsdp()
    if multirank.device().type != "cpu":
        return
    for name in ("_fsdp_collectives", "_fsdp_param_group", "_fsdp_state"):
        module = next(filter(None, (sys.modules.get(f"{home}.{name}") for home in _FSDP2)), None)
        if module is None:
            continue
        source, replaced = inspect.getsource(module), dict[str, Any]()
        if re.search(r"torch\.cuda\.(current_stream|stream)\(", source):
            replaced["cuda"] = _Overlay(torch.cuda, **_PLUMBING, is_available=lambda: True)
        if "torch.accelerator.current_stream()" in source:
            replaced["accelerator"] = _Overlay(torch.accelerator, **_PLUMBING)
        if "split_with_sizes_copy" in source and "preserve_version_counter" not in source:
            active.note("FSDP2's copy out of an all-gather")
            replaced["split_with_sizes_copy"] = _copy_out_as_on_cuda
        if "assert all_reduce_event is not None" in source:  # the CPU's stream returns none
            active.note(_NAME)
            torch.cpu.Stream.record_event = Stream.record_event
        if replaced:
            active.note(_NAME)
            vars(module)["torch"] = _Overlay(torch, **replaced)


def _copy_out_as_on_cuda(*args: Any, out: list[torch.Tensor], **kwargs: Any) -> None:
    """That FSDP2 relies on the CUDA kernel leaving version counters alone; the CPU's doesn't."""
    torch.split_with_sizes_copy(*args, out=[tensor.data for tensor in out], **kwargs)


@functools.cache
def for_offload() -> None:
    """Both FSDPs pin what they offload, which speeds up copies and changes no number."""
    if multirank.device().type == "cpu":
        active.note("ordinary memory for pinned")
        torch.Tensor.pin_memory = lambda tensor, device=None: tensor
        torch.Tensor.is_pinned = lambda tensor, device=None: True
        allocators: Any = torch._C._dynamo.guards
        if hasattr(allocators, "_empty_strided_cpu_pinned"):  # Inductor believes `is_pinned`
            allocators._empty_strided_cpu_pinned = allocators._empty_strided_cpu
        _for_offload()
        handle = sys.modules["torch.distributed.fsdp._runtime_utils"].FlatParamHandle
        prepare = handle.prepare_gradient_for_backward
        handle.prepare_gradient_for_backward = lambda self: _as_if_moved(prepare, self)


def _as_if_moved(prepare: Callable[[Any], None], handle: Any) -> None:
    """FSDP1 knows an offloaded gradient by its device, and would add to one that never moved."""
    prepare(handle)
    if handle._offload_params and hasattr(handle.flat_param, "_saved_grad_shard"):
        active.note("FSDP1's gradients count as offloaded")
        del handle.flat_param._saved_grad_shard
