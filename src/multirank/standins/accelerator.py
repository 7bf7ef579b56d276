"""Makes accelerate and transformers take the ranks' device for an accelerator."""

from __future__ import annotations

import os
import sys

import torch

import multirank
from multirank.standins import active


def use_cpu_ranks() -> bool:
    """Whether this rank has no GPU, which accelerate would take to mean that it trains alone."""
    device = multirank.device()
    if device.type == "cuda":
        return False
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    if device.type != "cpu":  # the fake accelerator, which accelerate does not know
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        if state := sys.modules.get("accelerate.state"):  # which would object to that pair
            state.AcceleratorState._check_initialized = lambda *_: None
    return True


def note_if_used() -> None:
    state = sys.modules.get("accelerate.state")
    if state and state.PartialState._shared_state and multirank.device().type != "cuda":
        active.note("accelerate told to use CPU ranks")


def as_the_ranks_device() -> None:
    """For a transformers that asks torch which accelerator it was built for, not which there is."""
    if multirank.device().type == "cpu" and torch._C._get_accelerator().type != "cpu":
        active.note("the CPU as torch's accelerator")
        torch._C._get_accelerator = lambda *_: torch.device("cpu")
