"""Pickles a call on its way to the ranks, and what they return or raise on the way back."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import json
import marshal
import pickle
import sys
import types
import unittest
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from multirank.base.errors import BadCall
from multirank.base.failure import describe
from multirank.launch.protocol import Kind

# What exceptions of Python's own keep outside their `__dict__`.
_SLOTS = ("errno", "strerror", "filename", "name")


def dump_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    __tracebackhide__ = True
    if not callable(fn):
        raise BadCall(f"torchrun needs a function, not {fn!r}; for a file, use torchrun.script")
    try:
        return _dumps(functools.partial(fn, *args, **kwargs))
    except Exception as error:
        parts = {
            "the function, or something that it closes over,": fn,
            **{f"argument {number}": value for number, value in enumerate(args, start=1)},
            **{f"argument {name!r}": value for name, value in kwargs.items()},
        }
        culprit = next((name for name, part in parts.items() if not _pickles(part)), "the call")
        raise BadCall(f"{culprit} cannot be pickled for the ranks: {describe(error)}") from None


def save_result(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        _Pickler(file).dump(value)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def kind_of(error: BaseException) -> Kind:
    classes = [
        (kind.__module__, _dumps(kind))
        for kind in type(error).__mro__
        if issubclass(kind, Exception) and _pickles(kind)
    ]
    slots = {name: getattr(error, name, None) for name in _SLOTS}
    attributes = {name: value for name, value in slots.items() if value is not None} | vars(error)
    return Kind(classes, plain(attributes))


def classes_of(kind: Kind) -> list[type[Exception]]:
    """Those of modules that are imported here. No test can have named another."""
    found = []
    for module, pickled in kind.classes:
        if module in sys.modules:
            with contextlib.suppress(Exception):
                found.append(pickle.loads(pickled))
    return found


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold, which take no import to read."""
    kept = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            kept[name] = json.loads(json.dumps(value))
    return kept


def _pickles(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            # cloudpickle drops the file's name, and a closure's traceback would have no source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            # cloudpickle takes only plain modules, which `torch.ops` and some others are not.
            return importlib.import_module, (value.__name__,)
        if isinstance(value, unittest.TestCase):
            return type(value), (value._testMethodName,), _state_of(value)
        torch = sys.modules.get("torch")
        if (
            torch
            and type(value) in (torch.Tensor, torch.nn.Parameter)
            and not (value.is_cpu or value.is_meta)
        ):
            # Or pytest would take a share of a GPU that it has not leased.
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _state_of(case: unittest.TestCase) -> dict[str, Any]:
    """What its `setUp` and its test have set, without the runner's own state and the fixture."""
    runners = vars(type(case)(case._testMethodName)).keys() | {case._testMethodName}
    return {
        name: value
        for name, value in vars(case).items()
        if name not in runners and not hasattr(type(value), "stays_in_pytest")
    }
