"""Sees what a script does, and asks for the stand-ins that it then needs."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

import torch.distributed as dist
from torch import nn

import multirank
from multirank.base import current
from multirank.launch.gpus import indices
from multirank.oracle import layouts, torchao
from multirank.oracle.layouts import fsdp1
from multirank.standins import active, needed


def before_the_run(gpus_to_show: int = 0) -> None:
    needed.by("any script")
    if gpus_to_show and _is_on_cpu():
        needed.for_cuda(gpus_to_show)
        return
    needed.by("a script as it is")
    if gpus_to_show > int(os.environ["WORLD_SIZE"]):
        indices.show(multirank.device().type, gpus_to_show)


def wrappers_asked_for() -> set[str]:
    """Of accelerate, or of a Trainer that is running. Both fall back on DDP without a word."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    trainers = (f for f in frames if f.f_globals.get("__name__") == "transformers.trainer")
    options = (getattr(frame.f_locals.get("self"), "args", None) for frame in trainers)
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        return {"FSDP2" if os.environ.get("FSDP_VERSION") == "2" else "FSDP"}
    return {"FSDP"} if any(getattr(each, "fsdp", None) for each in options) else set()


def after_joining() -> None:
    if dist.is_initialized():
        needed.by("a script's own collectives")


def before_wrapping(arguments: dict[str, Any]) -> None:
    if _is_on_cpu() and fsdp1.is_wrapper(arguments.get("self")):
        needed.by("fsdp1")
        if getattr(arguments.get("cpu_offload"), "offload_params", False):
            needed.by("offload")
        if arguments.get("device_id") is None:  # or it looks for a GPU
            arguments["device_id"] = multirank.device()
            active.note("the CPU as FSDP1's device")
    if getattr(arguments.get("offload_policy"), "pin_memory", False):
        needed.by("offload")


def after_wrapping(model: nn.Module) -> None:
    if not _is_on_cpu() and _keeps_to_the_cpu(model):
        current.enter("cpu")
        before_the_run()
        after_joining()
    if not (_is_on_cpu() and dist.is_initialized()):
        return
    if layouts.wrappers(model) & {"FSDP2", "HSDP"}:
        needed.by("fsdp2")
    if any(one.tensor_peers for one in layouts.held(model)):
        needed.by("a script's tp")
    if any(map(torchao.is_float8, model.modules())):
        needed.by("float8")
        if "CUDA" in active.NAMES:
            needed.by("float8 kernels")


def _keeps_to_the_cpu(model: nn.Module) -> bool:
    """On a machine with GPUs too, a script may train with the CPU and gloo."""
    is_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return is_gloo and {one.device.type for one in layouts.held(model)} == {"cpu"}


def _is_on_cpu() -> bool:
    return bool(multirank.device().type == "cpu")
