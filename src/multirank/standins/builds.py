"""Builds Inductor's C++ quickly. The suite's tensors are small, so a kernel costs its build alone.

The source of each kernel, and all that leads to it, stay as they are.
"""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch._inductor import codecache, config

from multirank.base import machine
from multirank.standins import dispatch, inductor

_QUICK_TO_BUILD = ["-O1", "-g0", "-w", "-pipe"]


@functools.cache
def quickly() -> None:
    inductor.scalar_kernels()
    if not dispatch.has_cpu_kernels() or not hasattr(config.cpp, "extra_cflags"):
        return  # Triton's kernels, or a release that takes no flags
    from torch._inductor.async_compile import AsyncCompile

    config.cpp.extra_cflags = [*config.cpp.extra_cflags, *_QUICK_TO_BUILD]
    # Ranks want the same kernels in the same order, so one would build while the others wait.
    # With more threads anywhere else, Inductor would start a pool of processes for Triton.
    for name in ("cpp_pybinding", "wait"):
        in_threads = config.patch(compile_threads=max(2, machine.cores()))
        setattr(AsyncCompile, name, in_threads(getattr(AsyncCompile, name)))
    codecache._precompile_header = functools.partial(_remembered, codecache._precompile_header)


def _remembered(precompile: Callable[..., str], *args: str, **options: Any) -> str:
    """Each process would run the preprocessor, only to learn the name of the finished header."""
    key = hashlib.sha256(repr(args).encode()).hexdigest()
    note = Path(codecache.cache_dir(), "precompiled_headers", key)
    with FileLock(note.with_suffix(".lock")):
        if not (note.exists() and os.path.exists(note.read_text())):
            note.write_text(precompile(*args, **options))
        return note.read_text()
