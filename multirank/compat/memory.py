"""Offloading to the host, for a rank whose device is the host."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.fsdp

import multirank
from multirank.compat import active, streams


@functools.cache
def for_offload() -> None:
    """Both FSDPs pin what they offload, which speeds up copies and changes no number."""
    if multirank.device().type == "cpu":
        active.note("ordinary memory for pinned")
        torch.Tensor.pin_memory = lambda tensor, device=None: tensor
        torch.Tensor.is_pinned = lambda tensor, device=None: True
        streams.for_offload()
        handle = sys.modules["torch.distributed.fsdp._runtime_utils"].FlatParamHandle
        prepare = handle.prepare_gradient_for_backward
        handle.prepare_gradient_for_backward = lambda self: _as_if_moved(prepare, self)


def _as_if_moved(prepare: Callable[[Any], None], handle: Any) -> None:
    """FSDP1 knows an offloaded gradient by its device, and would add to one that never moved."""
    prepare(handle)
    if handle._offload_params and hasattr(handle.flat_param, "_saved_grad_shard"):
        active.note("FSDP1's gradients count as offloaded")
        del handle.flat_param._saved_grad_shard
