"""Puts a Python function ahead of a device's kernels, below DTensor and compiled code."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

import multirank

_CHAINS: dict[Any, list[Callable[..., Any]]] = {}
_LIBRARIES: list[Any] = []
"""A registration lasts while its library is kept."""


def has_cpu_kernels(device: torch.device | None = None) -> bool:
    """True of the fake accelerator too. Without a device, of this rank's."""
    return (device or multirank.device()).type in ("cpu", "fake")


def ahead_of_kernels(functions: Mapping[Any, Callable[..., Any]]) -> None:
    """One for each operator, given first what it is ahead of: the kernel, or a later function.

    Does nothing where torch cannot pass the dispatch keys.
    """
    for operator, function in functions.items():
        library = torch.library.Library(operator.namespace, "IMPL")
        if operator not in _CHAINS and "with_keyset" in inspect.signature(library.impl).parameters:
            untraced = torch.compiler.disable(_between)  # or dynamo would take it up after a break
            kernel = functools.partial(untraced, operator)
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)
            _LIBRARIES.append(library)
        _CHAINS.setdefault(operator, []).append(function)


def _between(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    below = keys.remove(torch._C.DispatchKey.BackendSelect)
    call = functools.partial(operator.redispatch, below)
    for function in reversed(_CHAINS[operator]):
        call = functools.partial(function, call)
    return call(*args, **kwargs)
