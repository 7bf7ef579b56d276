"""What a warm parent imports ahead of its ranks, and what it must know to fork them safely."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from multirank.launch.protocol import OF_ONE_RANK, Preload, Ready
from multirank.launch.worker import forks

# A first compile or collective is mostly these lazy imports. One that a release lacks is left out.
TORCH_MODULES = (
    "pytest",
    "torch",
    "torch.distributed",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed._composable.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.distributed.checkpoint",
    "torch._dynamo.backends.debugging",
    "torch._dynamo.backends.distributed",
    "torch._functorch.aot_autograd",
    "torch._inductor.compile_fx",
    "torch._inductor.choices",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.halide",
    "torch._inductor.codegen.pallas",
    "torch._inductor.codegen.cpp_wrapper_cpu",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._dynamo.repro.after_dynamo",
    "torch.export._trace",
    "torch.utils.cpp_extension",
    "sympy.physics.units",
    "sympy.tensor.tensor",
)
# Inductor hashes the files of torch and Triton once in each process, which takes a second or two.
_DIGESTS_OF_THE_INSTALLATION = (
    ("torch._inductor.codecache", "torch_key"),
    ("triton.runtime.cache", "triton_key"),
    ("triton.compiler.compiler", "triton_key"),
)
_DYNAMOS_TABLES = (
    ("torch._dynamo.trace_rules", "get_torch_obj_rule_map"),
    ("torch._dynamo.variables.torch", "get_overridable_functions"),
    ("torch._dynamo.backends.registry", "_lazy_import"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Preloaded:
    variables: dict[str, str]
    """Variables that the imports set. A rank that made the imports itself would have them too."""
    ready: Ready


def load(wanted: Preload | None) -> Preloaded:
    before = dict(os.environ)
    modules = [*TORCH_MODULES, *wanted.modules] if wanted else []
    left_out = []
    gc.disable()  # imports make much that stays, and little garbage
    with _recording_reads() as read:
        if wanted and wanted.on_cuda:
            left_out = forks.import_sparing_cuda(modules, _import, wanted.gpus_are_alike)
        else:
            for module in modules:
                _import(module)
            if wanted and wanted.quick_compiles:
                _trace_inductors_patterns()
                _call_each(_DYNAMOS_TABLES)
        _call_each(_DIGESTS_OF_THE_INSTALLATION)
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
    threads = [t.name for t in threading.enumerate() if t is not threading.main_thread()]
    unsafe = f"a preloaded module started a thread ({', '.join(threads)})" if threads else ""
    gc.collect()
    gc.freeze()  # or a rank's first collection would copy every page that it shares with us
    gc.enable()
    if wanted and wanted.quick_compiles:
        _keep_garbage()
    variables = {name: value for name, value in os.environ.items() if name not in before}
    return Preloaded(variables, Ready(sorted(read), unsafe, left_out))


def clean_up() -> None:
    """Lets the imported modules remove their temporary files, without a slow interpreter exit."""
    atexit._run_exitfuncs()


def _keep_garbage() -> None:
    """A rank is short-lived, and tracing makes objects by the million."""
    gc.set_threshold(200_000)
    with contextlib.suppress(KeyError, AttributeError):  # a release that collects no more than that
        settings: Any = sys.modules["torch._dynamo.config"]
        settings.run_gc_after_compile = False
    # glibc would hand each freed tensor back to the system, and take a fault for each new page.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _import(module: str) -> None:
    # A rank that needs a module which fails here will import it again, and report that.
    with contextlib.suppress(Exception):
        importlib.import_module(module)


def _trace_inductors_patterns() -> None:
    """A process's first compile does this, for a second or so. With a GPU it would start CUDA."""
    with contextlib.suppress(Exception):  # elsewhere in this release, so each rank does it
        passes = importlib.import_module("torch._inductor.fx_passes.joint_graph")
        by_device = "input_device" in inspect.signature(passes.joint_graph_passes).parameters
        with contextlib.ExitStack() as stack:
            if bars := sys.modules.get("tqdm"):  # even a bar that is off would start a thread
                stack.enter_context(mock.patch.object(bars.tqdm, "monitor_interval", 0))
            passes.lazy_init(*[sys.modules["torch"].device("cpu")] * by_device)


def _call_each(functions: Iterable[tuple[str, str]]) -> None:
    for module, function in functions:
        with contextlib.suppress(Exception):  # not loaded, or elsewhere in this release
            getattr(sys.modules[module], function)()


class _Listed(str):
    """A name that came from going through all variables, as a copy of them does."""


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Notes the name of each environment variable that Python code looks up."""
    read: set[str] = set()
    kind: Any = type(os.environ)
    look_up, go_through = kind.__getitem__, kind.__iter__

    def recording(environ: Any, name: Any) -> Any:
        if not isinstance(name, _Listed):
            read.add(os.fsdecode(name))
        return look_up(environ, name)

    def listing(environ: Any) -> Iterator[Any]:
        return (_Listed(name) if name in OF_ONE_RANK else name for name in go_through(environ))

    with mock.patch.multiple(kind, __getitem__=recording, __iter__=listing):
        yield read
