"""Scalar C++ where Inductor would write Triton for a GPU.

Vector kernels cost each rank a probe of every instruction set, and take the C++ compiler several
times as long. Tracing, partitioning, fusion and the handling of collectives are the same for both.
"""

from __future__ import annotations

import contextlib
import importlib
import os

import torch._inductor.config
from torch._dynamo.utils import counters

from multirank.standins import active, dispatch


def scalar_kernels() -> None:
    if dispatch.has_cpu_kernels():
        torch._inductor.config.cpp.vec_isa_ok = False


def cache_for_each_rank() -> None:
    """AOTAutograd files a graph on DTensors by their device and their whole shape.

    Ranks on one device would load each other's, which is wrong where their shards differ in size.
    """
    with contextlib.suppress(ImportError, AttributeError):  # a release without that cache
        module = importlib.import_module("torch._functorch._aot_autograd.autograd_cache")
        own = os.path.join(module.cache_dir(), "aotautograd", f"rank{os.environ['RANK']}")
        module.AOTAutogradCache._get_tmp_dir = staticmethod(lambda: own)


def rounding_as_eager_does() -> None:
    """Inductor keeps fp32 between the operations that it fuses, where eager code rounds to bf16.

    Before a cast to float8, that difference flips roundings that are far coarser, on any device.
    """
    if hasattr(torch._inductor.config, "emulate_precision_casts"):
        active.note("eager's bf16 roundings in Inductor")
        torch._inductor.config.emulate_precision_casts = True


def random_numbers_as_eager_does() -> None:
    """Or compiled dropout draws other masks than the reference does."""
    torch._inductor.config.fallback_random = True


def note_if_used() -> None:
    if counters["aot_autograd"]["autograd_cache_saved"]:
        active.note("AOTAutograd's cache apart for each rank")
    if any(counters["inductor"].values()):
        if dispatch.has_cpu_kernels():
            active.note("scalar C++ from Inductor")
        if torch._inductor.config.fallback_random:
            active.note("eager random numbers in Inductor")
