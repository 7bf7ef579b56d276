"""Puts a Python function ahead of a device's kernels, below DTensor and compiled code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

import multirank


def has_cpu_kernels(device: torch.device | None = None) -> bool:
    """True of the fake accelerator too. Without a device, of this rank's."""
    return (device or multirank.device()).type in ("cpu", "fake")


def ahead_of_kernels(functions: Mapping[Any, Callable[..., Any]]) -> Any:
    """One for each operator, given the kernel first. They stay while the result is kept.

    Does nothing where torch cannot pass the dispatch keys.
    """
    library = torch.library.Library("aten", "IMPL")
    if "with_keyset" in inspect.signature(library.impl).parameters:
        untraced = torch.compiler.disable(_between)  # or dynamo would take it up after a break
        for operator, function in functions.items():
            kernel = functools.partial(untraced, function, operator)
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library


def _between(function: Any, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    below = keys.remove(torch._C.DispatchKey.BackendSelect)
    return function(functools.partial(operator.redispatch, below), *args, **kwargs)
