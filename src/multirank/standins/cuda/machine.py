"""A GPU for each rank, as the script and its libraries see it. torch and torchao see the truth."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.variables import ConstantVariable, TensorVariable

from multirank.standins import streams
from multirank.standins.asking import for_scripts, show

_MEMORY = 80 * 2**30
_DO_NOTHING = (
    "set_device set_device_index set_device_idx synchronize empty_cache init ipc_collect _sleep "
    "set_stream manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all "
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached "
    "reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode "
    "_record_memory_history _dump_snapshot _set_allocator_settings"
)
_NONE_IN_USE = (
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached "
    "max_memory_cached utilization power_draw temperature clock_rate"
)


class _Event(streams.Event):
    _at = 0.0

    def record(self, stream: Any = None) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return max(1000 * (end._at - self._at), 1e-6)


class _Stream(streams.Stream, contextlib.nullcontext[None]):
    enter_result = None
    device = torch.device("cpu")
    cuda_stream = 0


def show_gpus(count: int) -> None:
    own = int(os.environ["LOCAL_RANK"])
    properties = types.SimpleNamespace(
        name="NVIDIA H100 (a stand-in)", major=9, minor=0, total_memory=_MEMORY, uuid="stand-in"
    )
    properties.multi_processor_count = 132
    values: dict[str, Any] = {
        **dict.fromkeys(_DO_NOTHING.split()),
        **dict.fromkeys(_NONE_IN_USE.split(), 0),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), True),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), own),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
        **dict.fromkeys(("stream", "device_index"), contextlib.nullcontext()),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (_MEMORY, _MEMORY)),
        "device_count": count,
        "current_accelerator": torch.device("cuda"),
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (9, 0),
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "cudart": types.SimpleNamespace(cudaProfilerStart=int, cudaProfilerStop=int),
    }
    answers: dict[str, Callable[..., Any]] = {
        name: functools.partial(_constant, value) for name, value in values.items()
    }
    # The CPU's generator draws what the GPU's would, so it is the one to save and to seed.
    answers |= {
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * count,
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
        "set_rng_state_all": lambda states: torch.set_rng_state(states[own % len(states)]),
    }
    homes = [torch.cuda, torch.cuda.random, torch.cuda.memory, getattr(torch, "accelerator", None)]
    for home in (*homes, getattr(homes[-1], "random", None)):
        for name in filter(functools.partial(hasattr, home), answers):
            show(home, name, answers[name])
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, functools.partial(_constant, 0))
    for name in ("start", "stop"):
        show(torch.cuda.profiler, name, functools.partial(_constant, None))
    show(torch.cuda.nccl, "version", lambda: (2, 27, 5))
    show(torch.backends.cuda, "is_built", lambda: True)
    show(dist, "is_nccl_available", lambda: True)
    show(torch, "get_device_module", functools.partial(_module_of, torch.get_device_module))
    for name in ("is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype"):
        show(torch, name, functools.partial(_of_the_cpu, getattr(torch, name.replace("gpu_", ""))))
    dist.get_backend = for_scripts(dist.get_backend, lambda group=None: "nccl", own=True)
    torch.cuda.default_generators = (torch.default_generator,) * count
    torch.cuda.Stream, torch.cuda.Event = _Stream, _Event
    for kind in (torch.cuda.device, torch.cuda.device_of):
        kind.__init__ = _on_no_gpu
    show(torch._utils, "_get_available_device_type", lambda: "cuda")
    is_cuda = torch._C.TensorBase.is_cuda.__get__
    torch.Tensor.is_cuda = property(
        for_scripts(is_cuda, lambda tensor: not tensor.is_meta, own=True)
    )
    TensorVariable.method_attr_is_cuda = lambda tensor, tracer: ConstantVariable.create(
        "-packages/" not in tracer.f_code.co_filename
    )


def _on_no_gpu(selection: Any, device: Any) -> None:
    selection.idx = selection.prev_idx = -1


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _module_of(real: Callable[..., Any], device: Any = None) -> Any:
    return real(device or "cuda")


def _of_the_cpu(real: Callable[..., Any], device_type: str = "cuda") -> Any:
    return real("cpu" if device_type == "cuda" else device_type)
