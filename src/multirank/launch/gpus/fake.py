"""The fake accelerator of fake.cpp, on which a machine without a GPU rehearses a run on one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import subprocess
import types
from pathlib import Path
from typing import Any

import filelock
import torch

from multirank.base import machine
from multirank.launch.gpus.placement import FAKE
from multirank.standins import active

NAME = FAKE.device


def install() -> None:
    """Gives this process the device. The first use of a torch builds it, with a C++ compiler."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        import pytest

        pytest.skip("this torch asks other things of a new device than the fake accelerator has")
    torch.ops.load_library(_built())
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module())
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # of simulated jobs
    torch.distributed.Backend.backend_capability["fake"].append(NAME)
    torch.library.impl("aten::histc", "PrivateUse1", _count_as_cuda_does)
    _teach_inductor()
    active.note("a fake accelerator, with the CPU's kernels")


def _built() -> Path:
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = machine.cache() / "fake-accelerator" / f"{key}.so"
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
            options = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include", f"-L{home}/lib"]
            draft = library.with_suffix(".draft")
            compiler = os.environ.get("CXX", "g++")
            command = [compiler, *options, str(source), "-lc10", "-ltorch_cpu", "-o", str(draft)]
            subprocess.run(command, check=True)
            draft.rename(library)
    return library


def _count_as_cuda_does(values: torch.Tensor, *args: Any) -> torch.Tensor:
    """The CPU's histogram takes no integers, and transformers gives them to any other device."""
    return values.cpu().double().histc(*args).to(values)


def _must_exist(device: Any = None) -> None:
    if device is not None:
        torch.empty(0, device=torch.device(NAME, device) if isinstance(device, int) else device)


class _Selected(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        _must_exist(device)


def _module() -> types.ModuleType:
    """What `torch.cuda` is for a GPU."""
    module = types.ModuleType(NAME)
    vars(module).update(
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=lambda device=None: torch.Stream(),
        stream=lambda stream: contextlib.nullcontext(),
        device=_Selected,
        set_device=_must_exist,
        synchronize=_must_exist,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    for name in ("set_stream", "manual_seed_all", "empty_cache"):
        setattr(module, name, lambda *_: None)
    return module


def _teach_inductor() -> None:
    """The device's memory is the host's, so the C++ that Inductor writes for a CPU runs on it."""
    from torch._dynamo import device_interface
    from torch._inductor import config, scheduler
    from torch._inductor.codegen import common, cpp, cpu_device_op_overrides, wrapper

    # Inductor goes by a device's type in these three, and takes any that it does not know for CUDA.
    config.cuda_backend = "cpp"
    scheduler.BaseSchedulerNode.is_cpu = lambda _: True
    wrapper.PythonWrapperCodegen._generate_kernel_call_helper = functools.partialmethod(
        _as_on_the_host, wrapper.PythonWrapperCodegen._generate_kernel_call_helper
    )
    common.register_backend_for_device(NAME, cpp.CppScheduling, wrapper.PythonWrapperCodegen)
    common.register_device_op_overrides(NAME, cpu_device_op_overrides.CpuDeviceOpOverrides())
    device_interface.register_interface_for_device(NAME, device_interface.CpuInterface)


def _as_on_the_host(writer: Any, write_call: Any, *args: Any, **options: Any) -> Any:
    return write_call(writer, *args, **options | {"device": torch.device("cpu")})
