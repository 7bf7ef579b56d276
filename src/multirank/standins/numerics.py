"""Arithmetic on a GPU that is exact enough for the oracle, whatever the container has set."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.backends import cuda, cudnn

import multirank
from multirank.standins import dispatch

_ATTENTION_BACKWARDS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


def pin() -> None:
    """The libraries below torch read variables, which `gpus.placement.EXACT` sets."""
    # Reading an older switch for TF32 raises if a newer one disagrees with it, so both are set.
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for operations in _with_newer_switches():
        operations.fp32_precision = "ieee"
    cudnn.benchmark = False
    if multirank.device().type != "cpu":
        # An operator that has no deterministic kernel is one that users run all the same.
        torch.use_deterministic_algorithms(True, warn_only=True)
        if settings := getattr(torch.utils, "deterministic", None):
            settings.fill_uninitialized_memory = False  # NaN in padding is no user's experience
        _deterministic_attention()


def may_use_tf32() -> bool:
    if newer := _with_newer_switches():
        return any(operations.fp32_precision == "tf32" for operations in newer)
    return bool(cuda.matmul.allow_tf32 or cudnn.allow_tf32)


def _with_newer_switches() -> list[Any]:
    return [cuda.matmul, cudnn.conv, cudnn.rnn] if hasattr(cudnn, "conv") else []


@functools.cache
def _deterministic_attention() -> None:
    """Where a warning will do, torch gives one, and takes attention's other kernels."""
    if hasattr(cuda, "enable_cudnn_sdp"):
        cuda.enable_cudnn_sdp(False)  # as torch does where a warning won't do
    operators = [getattr(torch.ops.aten, name).default for name in _ATTENTION_BACKWARDS]
    dispatch.ahead_of_kernels(dict.fromkeys(operators, _strictly))


def _strictly(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=False)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(is_on, warn_only=only_warns)
