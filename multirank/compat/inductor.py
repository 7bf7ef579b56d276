"""Scalar C++ where Inductor would write Triton for a GPU.

Vector kernels cost each rank a probe of every instruction set, and take the C++ compiler several
times as long. Tracing, partitioning, fusion and the handling of collectives are the same for both.
"""

from __future__ import annotations

import torch._inductor.config
from torch._dynamo.utils import counters

import multirank
from multirank.compat import active

NAME = "scalar C++ from Inductor"


def scalar_kernels() -> None:
    if multirank.device().type == "cpu":
        torch._inductor.config.cpp.vec_isa_ok = False


def rounding_as_eager_does() -> None:
    """Inductor keeps fp32 between the operations that it fuses, where eager code rounds to bf16.

    Before a cast to float8, that difference flips roundings that are far coarser, on any device.
    """
    if hasattr(torch._inductor.config, "emulate_precision_casts"):
        active.note("eager's bf16 roundings in Inductor")
        torch._inductor.config.emulate_precision_casts = True


def note_if_used() -> None:
    if multirank.device().type == "cpu" and any(counters["inductor"].values()):
        active.note(NAME)
