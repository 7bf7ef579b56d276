"""Applies to a script the stand-ins that its wrappers need on CPU."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

import multirank
from multirank.compat import active, gloo, inductor, memory, norms, streams
from multirank.integrations import torchao, transformers
from multirank.launch import current
from multirank.oracle import layouts
from multirank.oracle.checked import Seen
from multirank.oracle.layouts import fsdp1


def before_the_run() -> None:
    # Or compiled dropout draws other masks than the reference does.
    inductor.random_numbers_as_eager_does()
    inductor.scalar_kernels()
    norms.summing_in_fp32()
    transformers.use_cpu_ranks()


def after_joining() -> None:
    if dist.is_initialized():
        gloo.for_averages()
        inductor.cache_for_each_rank()


def before_wrapping(arguments: dict[str, Any]) -> None:
    if _is_on_cpu() and fsdp1.is_wrapper(arguments.get("self")):
        streams.for_fsdp1()
        gloo.for_data_parallel()
        if getattr(arguments.get("cpu_offload"), "offload_params", False):
            memory.for_offload()
        if arguments.get("device_id") is None:  # or it looks for a GPU
            arguments["device_id"] = multirank.device()
            active.note("the CPU as FSDP1's device")
    if getattr(arguments.get("offload_policy"), "pin_memory", False):
        memory.for_offload()


def after_wrapping(model: nn.Module) -> None:
    if not _is_on_cpu() and _keeps_to_the_cpu(model):
        current.enter("cpu")
        before_the_run()
        after_joining()
    if not (_is_on_cpu() and dist.is_initialized()):
        return
    if layouts.wrappers(model) & {"FSDP2", "HSDP"}:
        streams.for_fsdp2()
        gloo.for_data_parallel()
    if any(one.tensor_peers for one in layouts.held(model)):
        gloo.for_partial_averages()
    if any(map(torchao.is_float8, model.modules())):
        gloo.for_float8()


def _keeps_to_the_cpu(model: nn.Module) -> bool:
    """On a machine with GPUs too, a script may train with the CPU and gloo."""
    is_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return is_gloo and {one.device.type for one in layouts.held(model)} == {"cpu"}


def names(seen: Seen) -> set[str]:
    found = set(active.NAMES)
    if _is_on_cpu():
        found.update(transformers.standins())
    if "compile" in seen.features:
        found |= {inductor.NAME} if _is_on_cpu() else set()
        found |= {"eager random numbers in Inductor"} if "dropout" in seen.features else set()
    for name in found:
        active.note(name)
    return found


def _is_on_cpu() -> bool:
    return bool(multirank.device().type == "cpu")
