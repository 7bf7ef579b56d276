"""transformers, and accelerate, which its Trainer runs on."""

from __future__ import annotations

import os
import sys

import multirank

PARALLEL_HOOKS = ("transformers.integrations.tensor_parallel", "transformers.distributed")
"""The modules whose hooks, or functions in place of `forward`, apply a model's own plans."""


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


def standins() -> list[str]:
    return ["accelerate told to use CPU ranks"] if "accelerate.state" in sys.modules else []
