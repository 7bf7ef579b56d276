"""The tensors in whatever a module takes or returns: containers, dataclasses and other objects."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from multirank.oracle.layouts import Piece

_DEEPEST = 8


def tensors(value: Any, path: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each with a path that is the same in another value of the same shape."""
    if isinstance(value, torch.Tensor | Piece):
        yield path, value
    elif depth:
        for key, part in _parts(value):
            yield from tensors(part, f"{path}[{key!r}]", depth - 1)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """A copy that shares nothing which leads to a tensor, nor a container that could take one."""
    if isinstance(value, torch.Tensor | Piece):
        return change(value)
    parts = {key: mapped(part, change, depth - 1) for key, part in _parts(value)} if depth else {}
    if isinstance(value, tuple) and parts:
        make: Any = getattr(value, "_make", type(value))
        return make(parts.values())
    if isinstance(value, list | MutableMapping):
        copied = copy.copy(value)
        for key, part in parts.items():
            copied[key] = part
        return copied
    if isinstance(value, Mapping) or all(part is vars(value)[k] for k, part in parts.items()):
        return value
    copied = copy.copy(value)
    vars(copied).update(parts)
    return copied


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    is_data = not callable(value) and not isinstance(value, type(copy))
    return list(getattr(value, "__dict__", {}).items()) if is_data else []
