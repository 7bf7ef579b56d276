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
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from multirank.launch.protocol import Preload, Ready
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
    ready: Ready


def load(wanted: Preload | None) -> Preloaded:
    before = dict(os.environ)
    modules = [*TORCH_MODULES, *wanted.modules] if wanted else []
    left_out = []
    with _recording_reads() as read:
        if wanted and wanted.on_cuda:
            left_out = forks.import_sparing_cuda(modules, _import, wanted.gpus_are_alike)
        else:
            for module in modules:
                _import(module)
        _take_digests()
    warnings.filterwarnings("ignore", r"This process .* is multi-threaded", DeprecationWarning)
    threads = [t.name for t in threading.enumerate() if t is not threading.main_thread()]
    unsafe = f"a preloaded module started a thread ({', '.join(threads)})" if threads else ""
    gc.collect()
    gc.freeze()  # or a rank's first collection would copy every page that it shares with us
    variables = {name: value for name, value in os.environ.items() if name not in before}
    return Preloaded(variables, Ready(sorted(read), unsafe, left_out))


def clean_up() -> None:
    """Lets the imported modules remove their temporary files, without a slow interpreter exit."""
    atexit._run_exitfuncs()


def _import(module: str) -> None:
    # A rank that needs a module which fails here will import it again, and report that.
    with contextlib.suppress(Exception):
        importlib.import_module(module)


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
