"""What a warm parent imports ahead of its ranks, and what it must know to fork them safely."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.cpp_wrapper_cpu",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._dynamo.repro.after_dynamo",
    "torch.export._trace",
    "torch.utils.cpp_extension",
    "sympy.physics.units",
    "sympy.tensor.tensor",
    "multirank.launch.imports",
    "multirank.launch.payload",
)
# Inductor hashes the files of torch and Triton once in each process, which takes a second or two.
_DIGESTS_OF_THE_INSTALLATION = (
    ("torch._inductor.codecache", "torch_key"),
    ("triton.runtime.cache", "triton_key"),
    ("triton.compiler.compiler", "triton_key"),
)


@dataclass(frozen=True)
class Preloaded:
    variables: dict[str, str]
    """Variables that the imports set. A rank that made the imports itself would have them too."""
    report: dict[str, Any]
    """For pytest: the variables that the imports read, and what makes a fork unsafe, if any."""


def load(modules: Sequence[str], *, on_cuda: bool) -> Preloaded:
    before = dict(os.environ)
    kept = harmless(modules, _spoils_cuda) if on_cuda and modules else list(modules)
    with _recording_reads() as read:
        _import(kept)
        _take_digests()
    threads = [t.name for t in threading.enumerate() if t is not threading.main_thread()]
    unsafe = f"a preloaded module started a thread ({', '.join(threads)})" if threads else None
    gc.collect()
    gc.freeze()  # or a rank's first collection would copy every page that it shares with us
    return Preloaded(
        variables={name: value for name, value in os.environ.items() if name not in before},
        report={
            "read": sorted(read),
            "unsafe": unsafe,
            "left_out": [module for module in modules if module not in kept],
        },
    )


def clean_up() -> None:
    """Lets the imported modules remove their temporary files, without a slow interpreter exit."""
    atexit._run_exitfuncs()


def harmless(modules: Sequence[str], is_spoilt: Callable[[], bool]) -> list[str]:
    """The modules that can be imported without spoiling this process, found in trial forks."""
    kept = list(modules)
    while kept and (culprit := _first_to_spoil(kept, is_spoilt)) is not None:
        del kept[culprit]
    return kept


def _first_to_spoil(modules: list[str], is_spoilt: Callable[[], bool]) -> int | None:
    readable, writable = os.pipe()

    def trial() -> bool:
        for module in modules:
            _import([module])
            if is_spoilt():
                break
            os.write(writable, b".")
        return True

    _in_fork(trial)
    os.close(writable)
    os.set_blocking(readable, False)
    with os.fdopen(readable, "rb", buffering=0) as pipe:
        passed = len(pipe.read(len(modules)) or b"")
    return passed if passed < len(modules) else None


def _spoils_cuda() -> bool:
    def cuda_is_untouched() -> bool:
        import torch

        return not torch.cuda._is_in_bad_fork()

    return not _in_fork(cuda_is_untouched)


def _in_fork(check: Callable[[], bool]) -> bool:
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        # A rank that needs a module which fails here will import it again, and report that.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)


def _take_digests() -> None:
    for module, function in _DIGESTS_OF_THE_INSTALLATION:
        with contextlib.suppress(Exception):  # not loaded, or elsewhere in this release
            getattr(sys.modules[module], function)()


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Notes the name of each environment variable that Python code looks up."""
    read: set[str] = set()
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def recording(environ: Any, name: Any) -> Any:
        read.add(os.fsdecode(name))
        return original(environ, name)

    kind.__getitem__ = recording
    try:
        yield read
    finally:
        kind.__getitem__ = original
