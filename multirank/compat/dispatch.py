"""Puts a Python function ahead of the CPU's kernels, below DTensor and compiled code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

import multirank


def ahead_of_cpu_kernels(functions: Mapping[Any, Callable[..., Any]]) -> Any:
    """One for each operator, given the dispatch keys first. They stay while the result is kept.

    Does nothing on a GPU, or where torch cannot pass the keys.
    """
    library = torch.library.Library("aten", "IMPL")
    can_go_between = "with_keyset" in inspect.signature(library.impl).parameters
    if multirank.device().type == "cpu" and can_go_between:
        for operator, function in functions.items():
            library.impl(operator, function, "BackendSelect", with_keyset=True)
    return library
