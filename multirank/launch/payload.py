"""Pickles a call on its way to the ranks, and their return values on the way back."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from multirank.errors import BadCall
from multirank.failure import describe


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
        torch = sys.modules.get("torch")
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda:
            # Or pytest would take a share of a GPU that it has not leased.
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
