"""Compiles quickly. The suite's tensors are small, so a kernel costs its build alone.

The source of each kernel, and all that leads to it, stay as they are.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch._dynamo import guards
from torch._inductor import codecache, compile_fx, config

from multirank.base import machine
from multirank.standins import dispatch, inductor

_QUICK_TO_BUILD = ["-O1", "-g0", "-w", "-pipe"]


@functools.cache
def quickly() -> None:
    inductor.scalar_kernels()
    if hasattr(guards, "profile_guard_manager"):  # flushes the CPU's caches, for a line in a log
        guards.profile_guard_manager = lambda *_: 0.0
    if not dispatch.has_cpu_kernels():
        return
    cache = getattr(codecache, "FxGraphCache", None)
    if hasattr(compile_fx, "_compile_fx_inner") and hasattr(cache, "load_with_key"):
        _one_rank_lowers_each_graph()
    if hasattr(getattr(codecache, "FxGraphCachePickler", None), "_reduce_fake_script_object"):
        _file_meshes_by_shape()
    if hasattr(config.cpp, "extra_cflags"):
        _quick_cpp()


def _one_rank_lowers_each_graph() -> None:
    """Ranks reach the same graph together, so all would miss Inductor's cache and do the work."""
    lower, look_up = compile_fx._compile_fx_inner, codecache.FxGraphCache.load_with_key
    held: list[contextlib.ExitStack] = []

    def lowering(*args: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as locks:
            held.append(locks)
            locks.callback(held.pop)
            return lower(*args, **options)

    def looking_up(key: str, *args: Any, **options: Any) -> Any:
        if held:
            held[-1].enter_context(FileLock(Path(codecache.cache_dir(), "locks", f"{key}.fx")))
        return look_up(key, *args, **options)

    compile_fx._compile_fx_inner = lowering
    codecache.FxGraphCache.load_with_key = staticmethod(looking_up)


def _file_meshes_by_shape() -> None:
    """A mesh that a graph takes as an input is read when the graph runs, not when it is lowered.

    Inductor would put all of it in the graph's key, with the rank, so that no key came twice.
    """
    from torch.distributed.device_mesh import DeviceMesh

    pickler: Any = codecache.FxGraphCachePickler
    in_full = pickler._reduce_fake_script_object

    def reduce(self: Any, fake: Any) -> Any:
        if type(self) is pickler and isinstance(fake.real_obj, DeviceMesh):
            return str, (repr(fake.real_obj),)
        return in_full(self, fake)

    pickler._reduce_fake_script_object = reduce


def _quick_cpp() -> None:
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
