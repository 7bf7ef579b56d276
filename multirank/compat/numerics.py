"""Arithmetic on a GPU that is exact enough for the oracle, whatever the container has set."""

from __future__ import annotations

import torch

import multirank


def pin() -> None:
    """The libraries below torch read variables, which `gpus.placement.EXACT` sets."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = False
    if multirank.device().type != "cpu":
        # An operator that has no deterministic kernel is one that users run all the same.
        torch.use_deterministic_algorithms(True, warn_only=True)
        if settings := getattr(torch.utils, "deterministic", None):
            settings.fill_uninitialized_memory = False  # NaN in padding is no user's experience
