"""Moves a rank to the device of second_device.cpp, and stages its collectives."""

import contextlib
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import filelock
import torch
import torch.distributed as dist

from multirank import folders
from multirank.launch import current
from multirank.launch.gpus import staged

NAME = "second"


def build():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = folders.cache() / "second-device" / f"{key}.so"
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
            options = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include", f"-L{home}/lib"]
            draft = library.with_suffix(".draft")
            compiler = os.environ.get("CXX", "g++")
            subprocess.run(
                [compiler, *options, source, "-lc10", "-ltorch_cpu", "-o", draft], check=True
            )
            draft.rename(library)
    return library


def _module():
    module = types.ModuleType(NAME)
    vars(module).update(
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=lambda device=None: torch.Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        device=lambda device: contextlib.nullcontext(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    for name in ("set_device", "set_stream", "synchronize", "manual_seed_all", "empty_cache"):
        setattr(module, name, lambda *_: None)
    return module


def on_it(library, folder, function, *args):
    """`folder` is an empty one that the ranks share."""
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module())
    current.enter(f"{NAME}:0")
    # Inductor writes no code for it, and torchao's optimizers compile themselves.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    rank, size, is_simulated = dist.get_rank(), dist.get_world_size(), dist.get_backend() == "fake"
    dist.barrier()
    dist.destroy_process_group()
    if is_simulated:
        dist.Backend.backend_capability["fake"].append(NAME)
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    else:
        staged.register(NAME)
        staged.take_the_place_of_nccl()
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    return function(*args)
