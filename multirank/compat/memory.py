"""Pinned memory, which only an accelerator's driver can give."""

from __future__ import annotations

import functools

import torch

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
