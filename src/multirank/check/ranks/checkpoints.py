"""Writes down when the script saves a checkpoint, and when it reads one."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from multirank.check.journal import Entry, Restored, Saved
from multirank.check.ranks import lines, trees
from multirank.oracle import layouts

_SAVERS = {
    "torch": ["save"],
    "safetensors.torch": ["save_file"],
    "torch.distributed.checkpoint": ["save", "save_state_dict", "async_save"],
}
_LOADERS = {
    "torch": ["load"],
    "safetensors.torch": ["load_file"],
    "torch.distributed.checkpoint": ["load", "load_state_dict"],
}


def follow(write: Callable[[Entry], None], last_step: Callable[[], int]) -> None:
    inside = threading.local()

    def saved(name: str, result: Any, *args: Any, **kwargs: Any) -> None:
        path = next((each for each in (*args, *kwargs.values()) if _is_a_file(each)), None)
        if name == "async_save":  # so that the files are whole when they are put aside
            getattr(result, "upload_completion", result).result()
        if name == "torch.save" and path is None:
            return
        tensors = trees.tensors(args[:1]) if name == "torch.save" else ()
        has_shards = any(
            layouts.is_dtensor(t) and t._local_tensor.shape != t.shape for _, t in tensors
        )
        named = path if isinstance(path, str | os.PathLike) else getattr(path, "name", "")
        write(Saved(last_step(), os.fspath(named or ""), has_shards, lines.here()))

    def loaded(name: str, result: Any, *args: Any, **kwargs: Any) -> None:
        write(Restored())

    def noting(real: Callable[..., Any], name: str, note: Callable[..., None]) -> Any:
        @functools.wraps(real)
        def noted(*args: Any, **kwargs: Any) -> Any:
            is_outermost, inside.call = not getattr(inside, "call", False), True
            try:
                result = real(*args, **kwargs)
            finally:
                inside.call = not is_outermost
            if is_outermost and threading.current_thread() is threading.main_thread():
                note(name, result, *args, **kwargs)
            return result

        return noted

    for table, note in ((_SAVERS, saved), (_LOADERS, loaded)):
        for home, names in table.items():
            with contextlib.suppress(ImportError):
                module = importlib.import_module(home)
                for name in filter(functools.partial(hasattr, module), names):
                    known = "torch.save" if (home, name) == ("torch", "save") else name
                    setattr(module, name, noting(getattr(module, name), known, note))


def _is_a_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or isinstance(getattr(value, "name", None), str)
