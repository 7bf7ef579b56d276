"""Kernels are shared between calls, and that changes no outcome."""

import os
import subprocess
from pathlib import Path

import pytest

from multirank import RankError
from multirank.launch.driver import kernels


def compile_and_run(factor, break_the_lowering=False):
    import torch
    import torch._inductor.graph

    from multirank.standins import inductor

    inductor.scalar_kernels()
    if break_the_lowering:
        torch._inductor.graph.GraphLowering.run = lambda *_: 1 / 0
    result = torch.compile(lambda x: x * factor + 1)(torch.ones(2)).tolist()
    libraries = Path(os.environ[kernels.VARIABLE]).glob("??/*.so")
    return result, {path: path.stat().st_mtime_ns for path in libraries}


@pytest.mark.slow
def test_a_kernel_is_reused_but_the_compiler_still_runs(warm):
    ((first, built),) = warm(compile_and_run, 2, nproc=1)
    assert built
    assert warm(compile_and_run, 2, nproc=1) == [(first, built)]
    assert (first, warm(compile_and_run, 3, nproc=1)[0][0]) == ([3, 3], [4, 4])
    with pytest.raises(RankError, match="ZeroDivisionError"):  # a cached graph would hide this
        warm(compile_and_run, 2, break_the_lowering=True, nproc=1)


def test_what_a_killed_compiler_left_is_dropped(warm):
    def die_in_mid_build():
        half = Path(os.environ[kernels.VARIABLE], "zz", "half.so")
        half.parent.mkdir(exist_ok=True)
        half.write_bytes(b"\x7fELF")
        subprocess.Popen(["sleep", "1000"])
        return half

    (half,) = warm(die_in_mid_build, nproc=1)
    assert half.exists()
    assert warm(half.exists, nproc=1) == [False]


def test_two_processes_never_share_a_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MULTIRANK_CACHE", str(tmp_path))
    first, second = kernels.KernelCache(), kernels.KernelCache()
    assert first.path != second.path
    first.close()
    later = kernels.KernelCache()
    assert later.path == first.path
    second.close()
    later.close()


@pytest.mark.parametrize("keeps_lowered", [False, True])
def test_traced_graphs_are_never_kept(monkeypatch, tmp_path, keeps_lowered):
    monkeypatch.setenv("MULTIRANK_CACHE", str(tmp_path))
    cache = kernels.KernelCache(keeps_lowered)
    for name in ("aotautograd", "dynamo", "fxgraph"):
        (cache.path / name).mkdir()
    cache.begin_call()
    assert os.listdir(cache.path) == ["fxgraph"] * keeps_lowered
    cache.close()


def test_a_folder_that_the_user_chose_is_used_and_left_alone(cold, monkeypatch, tmp_path):
    (tmp_path / "fxgraph").mkdir()
    monkeypatch.setenv(kernels.VARIABLE, str(tmp_path))
    assert cold(os.getenv, kernels.VARIABLE, nproc=1) == [str(tmp_path)]
    assert (tmp_path / "fxgraph").exists()
